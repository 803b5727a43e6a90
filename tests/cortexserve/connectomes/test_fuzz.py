"""Whatever a file holds, the readers answer with a sound result or a CortexServeError."""

import contextlib
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes
from scipy.io import savemat

from cortexserve.atlas import atlas_for
from cortexserve.cohort import Cohort
from cortexserve.connectomes.conventions import ORDERS, standardise
from cortexserve.connectomes.phenotype import join_phenotype, read_phenotype
from cortexserve.connectomes.reader import read_connectomes
from cortexserve.errors import CortexServeError
from tests.support.connectome_files import (
    NAMES,
    r_matrix,
    series_of,
    write_atlas_image,
    write_bold,
    write_relmat,
)

WORDS = [
    "",
    "0",
    "1",
    "2",
    "3",
    "0.5",
    "-0.25",
    "1e300",
    "inf",
    "n/a",
    "-9999",
    "#",
    "#1",
    '"',
    "a b",
    "²",
    "\0",
]
WORDS += ["id", "SUB_ID", "DX_GROUP", "age", "sex", "site", "session", "mean_fd", "ASD", "sub-1", *NAMES[:3]]
TABLES = st.builds(
    lambda rows, separator: "\n".join(separator.join(row) for row in rows),
    st.lists(st.lists(st.sampled_from(WORDS), max_size=7), max_size=12),
    st.sampled_from(",;\t "),
)
ATLASES = st.sampled_from([None, atlas_for(4), atlas_for(6), atlas_for(100)])
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=11) | st.sampled_from(
    [(4, 4), (6,), (12, 4)]
)
ARRAYS = arrays(scalar_dtypes() | st.sampled_from([np.dtype(float), np.dtype("U3")]), SHAPES)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("fuzz"), r_matrix()[:6, :6]
    write_relmat(folder / "good.tsv", small, NAMES[:6])
    np.save(folder / "good.npy", small)
    np.savez(folder / "good.npz", X=small, y=[0, 1] * 3, site=list("abcabc"))
    savemat(folder / "good.mat", {"names": np.array(NAMES[:6], object), "Z": small})
    pd.DataFrame(small).to_excel(folder / "good.xlsx")
    write_bold(folder / "good.nii", write_atlas_image(folder / "atlas.nii"), series_of(length=34))
    return folder


def assert_sound(cohort):
    assert cohort.vectors.dtype == np.float32
    assert not np.isinf(cohort.vectors).any()
    assert len(cohort.ids) == len(cohort.vectors) == len(cohort.labels) == len(cohort.sites) > 0


def read(path, content, **options):
    path.write_bytes(content)
    with contextlib.suppress(CortexServeError):
        assert_sound(read_connectomes(path, limit=2**20, **options)[0])


@given(TABLES | st.text(), ATLASES)
def test_any_text(folder, text, atlas):
    read(folder / "text.csv", text.encode(), atlas=atlas)


@given(TABLES | st.text())
def test_any_phenotype(folder, text):
    (folder / "phenotype.csv").write_bytes(text.encode())
    with contextlib.suppress(CortexServeError):
        cohort = Cohort(["1", "sub-2", "a#1"], np.zeros((3, 6), np.float32))
        joined = join_phenotype(cohort, read_phenotype(folder / "phenotype.csv")).cohort
        assert_sound(joined)
        assert set(joined.labels[np.isfinite(joined.labels)]) <= {0, 1}


@given(
    st.dictionaries(st.sampled_from(["X", "Z", "timeseries", "a1", "names", "y", "sex", "site_idx"]), ARRAYS),
    ATLASES,
)
def test_any_arrays(folder, variables, atlas):
    np.savez(content := io.BytesIO(), **variables)
    read(folder / "arrays.npz", content.getvalue(), atlas=atlas)


@given(
    st.sampled_from(["vectors", "matrices", "timeseries"]),
    st.lists(arrays(float, SHAPES), max_size=2),
    st.sampled_from([None, "r", "z"]),
    st.sampled_from(ORDERS),
)
def test_any_request(kind, subjects, values, order):
    with contextlib.suppress(CortexServeError):
        assert_sound(standardise(**{kind: subjects}, atlas=atlas_for(4), values=values, order=order))


@pytest.mark.parametrize("suffix", ["tsv", "npy", "npz", "mat", "xlsx", "nii"])
@given(
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=4), st.integers(-9, 0)
)
def test_a_damaged_file(folder, suffix, changes, end):
    content = bytearray((folder / f"good.{suffix}").read_bytes())
    for place, byte in changes:
        content[place % (352 if suffix == "nii" else len(content))] = byte
    read(folder / f"damaged.{suffix}", content[: end or None], atlas_image=folder / "atlas.nii")
