import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.atlas import schaefer100
from cortexserve.wire import limits
from cortexserve.wire.frames import pack_npy
from tests.support.abide import answer, as_csv, as_npz, column, r_matrix, refusal, upload


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """The service's temporary folder."""
    folder = tmp_path_factory.mktemp("scratch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(folder))
        yield folder


def test_the_answer_of_read_is_a_request_for_every_route(client, unseen, scratch):
    files = {
        f"{name}.npy": pack_npy(r_matrix(v)) for name, v in zip(unseen.ids[:10], unseen.vectors, strict=False)
    }
    flat = r_matrix(unseen.vectors[10])
    flat[5] = flat[:, 5] = 0
    files |= {"sub-77.csv": as_csv(flat), "notes.txt": b"nothing here"}
    rows = "".join(f"{name}\tlab\t{20 + n}\n" for n, name in enumerate([*unseen.ids[:10], "77", "sub-99"]))
    table = f"participant_id\tsite\tage\n{rows}".encode()
    response = upload(client, "read", files, table)
    found = answer(response)
    assert found["ids"] == [*unseen.ids[:10], "sub-77"] and found["rows_without_subject"] == ["sub-99"]
    assert [failure["file"] for failure in found["unreadable"]] == ["notes.txt"]
    np.testing.assert_allclose(found["vectors"][:10], unseen.vectors[:10], atol=2e-6)
    assert found["vectors"][10].count(None) == 99 and not list(scratch.iterdir())

    sent = {
        route: client.post(f"/abide/{route}", content=response.content)
        for route in ("embed", "qc", "explain", "cluster", "sites")
    }
    assert {reply.status_code for reply in sent.values()} == {200}
    assert column(sent["qc"], "qc")[10]["faulty_parcels"] == {"flat_parcel": [schaefer100().parcels[5]]}
    client.delete("/abide/sites/lab")
    assert upload(client, "embed", files, table).json()["detail"].startswith("File 12: ")
    del files["notes.txt"]
    direct = column(upload(client, "embed", files, table), "embedding")
    np.testing.assert_allclose(direct, column(sent["embed"], "embedding"), atol=1e-4)


def test_every_route_selects_files_and_accounts_for_them(client, unseen):
    files = {
        f"study/sub-{n}_reg-{reg}_relmat.csv": as_csv(r_matrix(unseen.vectors[n + 10 * (reg == "b")]))
        for n in range(10)
        for reg in "ab"
    }
    files["study/people.csv"] = ("Nr,Ort\n" + "".join(f"{n},Ulm\n" for n in range(10))).encode()
    response = upload(client, "embed", files)
    assert refusal(response) == (422, "ambiguous_files") and "sub-" not in response.text
    assert response.json()["detail"].endswith("select=reg=a or select=reg=b.")
    for route in ("embed", "qc", "explain", "cluster", "sites", "read"):
        found = answer(upload(client, route, files, select="reg=b", id_column="Nr", site_column="Ort"))
        assert found["columns"] == {"id": "Nr", "site": "Ort"}
        fates = {use["file"]: use["status"] for use in found["account"]}
        assert fates == {name: "passed_over" if "reg-a" in name else "used" for name in files}
    client.delete("/abide/sites/Ulm")
    assert found["files"][3] == ["study/sub-3_reg-b_relmat.csv"]
    np.testing.assert_allclose(found["vectors"], unseen.vectors[10:20], atol=1e-4)
    assert len(answer(upload(client, "read?select=reg=a&select=reg=b", files))["ids"]) == 20


def test_options_settle_what_is_ambiguous(client, unseen):
    files = {"SECRET.csv": as_csv(r_matrix(unseen.vectors[0]) - np.eye(100))}
    response = upload(client, "read", files)
    assert refusal(response) == (422, "ambiguous_values") and "SECRET" not in response.text
    assert (response.json()["option"], response.json()["value"]) == ("values", ["r", "z"])
    assert response.json()["detail"].endswith("with values=r or values=z.")
    (listed,) = answer(upload(client, "read", files | {"--tr.npy": pack_npy(unseen.vectors[1])}))[
        "unreadable"
    ]
    assert listed["reason"].startswith("The diagonal") and listed["reason"].endswith("values=r or values=z.")
    found = answer(upload(client, "read", files, values="r", tr=""))
    np.testing.assert_allclose(found["vectors"], unseen.vectors[:1], atol=1e-5)
    response = upload(client, "read", files, b"id,age\nSECRET2,4\n", values="r")
    assert refusal(response) == (422, "no_match") and "SECRET" not in response.text


def test_files_of_one_name_stay_apart(client, unseen, scratch):
    names = ["sub-a/fc.npy", "sub-b/fc.npy", "x.npy", "x.npy", "x.npy/y.npy", "../../z.npy"]
    response = upload(
        client, "read", [(name, pack_npy(v)) for name, v in zip(names, unseen.vectors, strict=False)]
    )
    assert answer(response)["ids"] == ["sub-a", "sub-b", "upload/x", "upload-4/x", "y", "z"]
    np.testing.assert_allclose(answer(response)["vectors"], unseen.vectors[:6], atol=2e-6)


@given(name=st.text("./\\a-é \t:%", max_size=12), repeats=st.sampled_from([1, 100]), sound=st.booleans())
def test_any_name_is_read_and_leaves_no_trace(client, unseen, scratch, name, repeats, sound):
    content = pack_npy(unseen.vectors[0]) if sound else b"junk"
    response = upload(client, "read", {f"{name * repeats}x.npy": content})
    assert response.status_code == (200 if sound else 422)
    assert "cortexserve-" not in response.text and not list(scratch.iterdir())


def test_an_image_is_read_with_the_atlas_sent(client):
    import nibabel

    labels = np.arange(1, 101, dtype=np.int16).reshape(5, 5, 4)
    series = np.random.default_rng(0).normal(size=(5, 5, 4, 60)).astype(np.float32)
    series[0, 0, 1] = series[0, 0, 0]
    files = [
        (field, (f"{field}.nii", nibabel.Nifti1Image(data, np.eye(4)).to_bytes()))
        for field, data in (("files", series), ("atlas_image", labels))
    ]
    assert "with tr=SECONDS." in client.post("/abide/read", files=files).json()["detail"]
    found = answer(client.post("/abide/read", files=files, data={"tr": "2"}))
    assert found["vectors"][0][0] == pytest.approx(np.arctanh(0.999), abs=1e-4) and found["n_timepoints"] == [
        60
    ]


@pytest.mark.usefixtures("inline")
def test_uploads_past_a_limit_are_refused(client, unseen, scratch, monkeypatch):
    for name, value in {
        "UPLOAD_FILES": 3,
        "UNPACKED_BYTES": 150_000,
        "TABLE_BYTES": 1000,
        "JSON_BYTES": 200_000,
    }.items():
        monkeypatch.setattr(limits, name, value)
    one, four = pack_npy(unseen.vectors[0]), as_npz(X=unseen.vectors[:4])
    assert upload(client, "read", [("a.npy", one)] * 3).status_code == 200
    assert upload(client, "read", [("a.npz", four)]).status_code == 200
    for files in (
        [("a.npy", one)] * 4,
        [("a.npz", four)] * 2,
        [("a.npz", as_npz(X=unseen.vectors[:5]))],
        [("a.csv", b"0," * 501)],
    ):
        assert refusal(upload(client, "read", files)) == (413, "too_large")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "sent",
    [
        {"json": {"files": []}},
        {"files": {"file": ("a.csv", b"1")}},
        {"files": {"files": (None, b"a.csv")}},
        {"files": {"files": ("a.csv", b"1")}, "data": {"colour": "red"}},
        {"files": {"files": ("a.csv", b"1")}, "data": {"tr": "nan"}},
        {"content": b"--x\r\nbroken", "headers": {"content-type": "multipart/form-data; boundary=x"}},
        {"content": b"junk", "headers": {"content-type": "multipart/form-data"}},
    ],
)
def test_a_wrong_form_is_refused(client, sent):
    assert refusal(client.post("/abide/read", **sent)) == (422, "invalid_input")
