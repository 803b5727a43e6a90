import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from sklearn.decomposition import PCA

from cortexserve.atlas import atlas_for, schaefer100, to_matrices, to_vectors
from cortexserve.errors import CheckpointError, InputError
from models.checkpoints import save_checkpoint
from models.connectome.cortex.fast import FastCortex
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.fitting.components import principal_components
from models.connectome.loading import load_connectome_model, save_connectome_model
from models.connectome.networks import Networks, fill_edges
from models.connectome.qc import assess
from tests.support.connectome import logits, missing, with_missing_edges, with_parcel

CPU = torch.device("cpu")
TINY = CortexConfig(stem=32, tokens=4, width=64, layers=2, heads=4, feedforward=64, reconstructor=32)


def relative_error(found, expected):
    return float(np.linalg.norm(np.asarray(found) - np.asarray(expected)) / np.linalg.norm(expected))


def random_cortex(training, sizes=TINY):
    torch.manual_seed(0)
    return CortexModel(schaefer100(), training.vectors.mean(0)[None], Cortex(sizes).eval(), scale=0.1)


def test_cortex_has_the_cards_size_and_order():
    with torch.device("meta"):
        network = Cortex(CortexConfig())
    widths = [
        (4950, 512),
        (512, 32 * 1024),
        (1024, 512),
        (512, 256),
        (256, 128),
        (128, 1),
        (256, 1024),
        (1024, 4950),
    ]
    layer = 4 * 1024 * 1025 + 4096 * 1025 + 1024 * 4097 + 4 * 1024
    expected = sum((inputs + 1) * outputs for inputs, outputs in widths) + 16 * layer + 32 * 1024 + 2 * 1024
    assert sum(weight.numel() for weight in network.parameters()) == expected
    assert round(expected / 1e6, 1) == 226.9
    parts = dict.fromkeys(name.split(".")[0] for name in network.state_dict())
    assert list(parts) == ["positions", "stem", "layers", "norm", "encoder", "classifier", "reconstructor"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@torch.no_grad()
def test_the_fast_forward_pass_agrees_with_the_plain_one(training, dtype, tolerance):
    network, edges = random_cortex(training).network, torch.tensor(training.vectors[:8])
    for found, expected in zip(FastCortex(network, dtype)(edges), network(edges), strict=True):
        assert relative_error(found, expected) < tolerance


@torch.no_grad()
def test_half_precision_stays_finite_when_a_branch_overflows(training):
    network = random_cortex(training).network
    network.layers[0].linear1.weight *= 1e5
    outputs = FastCortex(network, torch.float16)(1e4 * torch.tensor(training.vectors[:2]))
    assert all(output.isfinite().all() for output in outputs)


@pytest.mark.gpu
def test_cortex_on_a_gpu_agrees_with_the_plain_forward_pass(tmp_path, everyone):
    plain = random_cortex(everyone, replace(CortexConfig(), layers=4))
    save_connectome_model(tmp_path, plain, {}, "card")
    served = load_connectome_model(str(tmp_path), torch.device("cuda"))
    assert served.describe()["path"] == "triton"
    expected = plain.run(everyone.vectors[:, None])
    for count in (3, 33, len(everyone)):
        for found, whole in zip(served.run(everyone.vectors[:count, None]), expected, strict=True):
            assert relative_error(found, whole[:count]) < 1e-2


def test_networks_embeds_strengths_and_block_means_and_reconstructs_by_least_squares(unseen):
    model = load_connectome_model("networks", CPU)
    output, matrix = model.run(model.features(unseen.vectors[:1])), to_matrices(unseen.vectors[0], np.nan)
    np.testing.assert_allclose(output.embeddings[0, :100], np.nanmean(matrix, axis=1), atol=1e-6)
    assert output.embeddings[0, 100] == pytest.approx(np.nanmean(matrix[:9, :9]), abs=1e-6)  # left visual
    assert output.embeddings.shape == (1, 205) and output.logits is None
    residual = model.run(unseen.vectors[:1, None] - output.reconstructions[:, None])
    np.testing.assert_allclose(residual.embeddings, 0, atol=1e-6)
    np.testing.assert_allclose(
        model.run(output.reconstructions[:, None]).reconstructions, output[1], atol=1e-5
    )


@given(st.integers(0, 1000), st.floats(0, 0.2))
def test_filling_keeps_measured_edges_and_recovers_parcel_terms(seed, share):
    random = np.random.default_rng(seed)
    terms = random.normal(0, 0.1, 30)
    truth = to_vectors(0.4 + terms[:, None] + terms).astype(np.float32)[None]
    gone = random.random(truth.shape) < share
    filled = fill_edges(np.where(gone, np.nan, truth), np.zeros(435, np.float32), atlas_for(30))
    np.testing.assert_array_equal(filled[~gone], truth[~gone])
    np.testing.assert_allclose(filled, truth, atol=0.04)


def test_tangent_features_are_the_matrix_logarithm(tangent, unseen):
    shrunk = 0.8 * to_matrices(np.tanh(unseen.vectors[0].astype(float)), 1) + 0.2 * np.eye(100)
    whitener = np.linalg.inv(linalg.sqrtm(tangent.mean_matrix.astype(float)))
    expected = to_vectors(linalg.logm(whitener @ shrunk @ whitener))
    np.testing.assert_allclose(tangent.features(unseen.vectors[:1])[0, 1], expected, atol=1e-4)


def test_components_are_orthonormal_and_beat_plain_pca_on_new_subjects(training, unseen):
    mean = training.vectors.mean(0)
    ours, plain = principal_components(training.vectors - mean, 64), PCA(64).fit(training.vectors).components_
    np.testing.assert_allclose(ours @ ours.T, np.eye(64), atol=1e-4)
    assert np.linalg.norm((unseen.vectors - mean) @ ours.T) > np.linalg.norm(
        (unseen.vectors - mean) @ plain.T
    )


@pytest.mark.parametrize("kind", ["tangent", "cortex"])
def test_a_checkpoint_gives_back_the_same_results(tmp_path, tangent, training, unseen, kind):
    model = tangent if kind == "tangent" else random_cortex(training)
    save_connectome_model(tmp_path, model, {"auc": 0.5}, "card")
    loaded = load_connectome_model(str(tmp_path), CPU)
    for before, after in zip(*(assess(one, unseen.take(slice(3))) for one in (model, loaded)), strict=True):
        np.testing.assert_allclose(after.embedding, before.embedding, atol=1e-5)
        assert (after.logit, after.z) == pytest.approx((before.logit, before.z), abs=1e-4)
        assert after.flags == before.flags
    described = json.loads(json.dumps(loaded.describe(), allow_nan=False))
    assert (described["name"], described["embedding_width"], described["metrics"]) == (
        kind,
        256,
        {"auc": 0.5},
    )
    assert described["sites"] == sorted(model.sites) and len(loaded.fingerprint) == 32


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model": "cortexfm"}, "holds a 'cortexfm' model"), ({"model": "tangent"}, "Cannot build the model")],
)
def test_another_kind_of_checkpoint_is_refused(tmp_path, config, message):
    save_checkpoint(tmp_path, config, {"weight": torch.ones(1)}, {}, "card")
    with pytest.raises(CheckpointError, match=message):
        load_connectome_model(str(tmp_path), CPU)


@pytest.mark.parametrize("kind", ["networks", "tangent", "cortex"])
def test_a_subjects_result_does_not_depend_on_the_others(tangent, training, unseen, kind):
    model = {"networks": Networks(schaefer100()), "tangent": tangent, "cortex": random_cortex(training)}[kind]
    group = unseen.take(slice(6))
    group.vectors[1] = with_parcel(group, missing)[0].vectors[1]
    group.vectors[2] = with_missing_edges(group, 0.1).vectors[2]
    group.vectors[3] *= 5
    for row, together in enumerate(assess(model, group)):
        (alone,) = assess(model, group.take([row]))
        np.testing.assert_allclose(alone.embedding, together.embedding, atol=1e-3)
        assert (alone.logit, alone.z) == pytest.approx((together.logit, together.z), abs=1e-3)
        assert alone.flags == together.flags


def test_missing_parcels_and_edges_hardly_move_the_tangent_score(tangent, unseen):
    """Mean edges in a missing parcel's place would make the matrix indefinite, and swamp the score."""
    subjects = gappy = unseen.take(slice(20))
    for seed in range(4):
        gappy = with_parcel(gappy, missing, seed)[0]
    whole = logits(assess(tangent, subjects))
    for faulty in (gappy, with_missing_edges(subjects, 0.05)):
        assert np.corrcoef(logits(assess(tangent, faulty)), whole)[0, 1] > 0.9
    size = np.linalg.norm(tangent.features(gappy.vectors)[:, 1], axis=1)
    assert (size < np.linalg.norm(tangent.features(subjects.vectors)[:, 1], axis=1)).all()


def test_another_number_of_edges_is_refused(unseen):
    with pytest.raises(InputError, match=r"4,950 edges.*has 190"):
        assess(Networks(atlas_for(20)), unseen)
