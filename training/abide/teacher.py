"""`tangent` as the teacher of `cortex`.

A few hundred labels cannot steer 227M weights. So the network starts as a linear model that already
reconstructs and scores well, and is then fine-tuned on the teacher's scores of resampled connectomes.
"""

import numpy as np
import torch
from torch import Tensor, nn

from cortexserve.atlas import to_matrices, to_vectors
from models.connectome.cortex.network import Cortex
from models.connectome.fitting.offsets import remove_offsets, site_rows
from models.connectome.fitting.ridge import Ridge
from models.connectome.fitting.splits import slices
from models.connectome.tangent.model import TangentModel
from models.connectome.tangent.space import map_eigenvalues

TIME_POINTS = 200
STUDENT_PENALTY = 0.3
CODE_SCALE = 0.25
POSITION_SCALE = 8.0


def resampled_lessons(
    teacher: TangentModel, edges: np.ndarray, sites: list[str | None], count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Harmonised edges and the teacher's logits: the real subjects', then `count` made-up scans'.

    A made-up scan correlates a time series drawn partly from one subject's matrix and partly from that of
    another at the same site. Unlike averages of subjects, such scans vary in every direction.
    """
    first = random.integers(len(edges), size=count)
    peers = site_rows([site or "" for site in sites])
    second = np.array([random.choice(peers[sites[row] or ""]) for row in first], int)
    roots = {
        row: map_eigenvalues(
            to_matrices(np.tanh(edges[row]), 1), lambda values: np.maximum(values, 1e-3) ** 0.5
        )
        for row in {*first, *second}
    }
    lessons = np.vstack([edges, np.empty((count, edges.shape[1]), np.float32)])
    for lesson, one, other in zip(lessons[len(edges) :], first, second, strict=True):
        noise = random.standard_normal((teacher.atlas.n_parcels, TIME_POINTS), np.float32)
        cut = random.integers(TIME_POINTS)
        series = np.hstack([roots[one] @ noise[:, :cut], roots[other] @ noise[:, cut:]])
        series /= np.linalg.norm(series, axis=1, keepdims=True)
        lesson[:] = np.arctanh(to_vectors(series @ series.T).clip(-0.999, 0.999))
    names, logits = sites + [sites[row] for row in first], np.zeros(len(lessons), np.float32)
    for rows in slices(len(lessons)):
        features = teacher.features(lessons[rows])
        remove_offsets(features, names[rows], teacher.sites)
        lessons[rows] = features[:, 0]
        if teacher.scored:
            logits[rows] = teacher.run(features).logits
    return lessons, logits


@torch.no_grad()
def start_linear(network: Cortex, teacher: TangentModel, inputs: np.ndarray, logits: np.ndarray) -> None:
    """Make the network project on the teacher's components, and score by a ridge fitted to its `logits`.

    A code (the score, then the components) passes each GELU as a pair (a, −a): GELU(a) − GELU(−a) = a.
    The layers start as the identity, and large constant positions keep the last LayerNorm nearly linear.
    Spare units keep their random inputs and start with no say.
    """
    sizes = network.config
    size = min(
        sizes.stem // 2, sizes.width // 4, sizes.encoder // 2, sizes.reconstructor // 2, sizes.embedding
    )
    size = min(size, len(teacher.components) + 1)
    if size < 1 or sizes.classifier < 2:
        return
    mean = inputs.mean(axis=0)
    score = _linear_score(teacher, inputs - mean, logits - logits.mean())
    basis = torch.tensor(teacher.components[: size - 1])
    identity = torch.eye(size)

    _pass_through(network.stem, torch.cat([torch.tensor(score), CODE_SCALE * basis]), torch.empty(0, size))
    tokens = network.stem[2].weight.view(sizes.tokens, sizes.width, sizes.stem)  # type: ignore[operator]
    tokens[:, : 2 * size, : 2 * size] = _both_signs(_both_signs(identity).T)
    constant = network.positions[0, :, 2 * size :]
    constant.copy_(POSITION_SCALE * nn.functional.layer_norm(constant, constant.shape[1:], eps=1e-12))
    network.positions[0, :, : 2 * size] = 0
    for layer in network.layers:
        for name in ("self_attn.out_proj", "linear2"):
            for weight in layer.get_submodule(name).parameters():
                weight.zero_()
    token_spread = POSITION_SCALE * (1 - 2 * size / sizes.width) ** 0.5
    _pass_through(network.encoder, token_spread * torch.eye(size, sizes.width), identity)
    _pass_through(network.classifier, torch.eye(1, sizes.embedding), torch.ones(1, 1))
    network.classifier.get_parameter("2.bias").fill_(float(logits.mean() - score[0] @ mean))
    _pass_through(network.reconstructor, torch.eye(size, sizes.embedding)[1:], basis.T / CODE_SCALE)


def _linear_score(teacher: TangentModel, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Weights (1, edges). The ridge sees half-whitened matrices, which are nearer the tangent space."""
    if teacher.mean_matrix is None:
        return np.zeros_like(inputs[:1])
    whitener = map_eigenvalues(teacher.mean_matrix, lambda values: values**-0.25)

    def whiten(vectors: np.ndarray) -> np.ndarray:
        return to_vectors(whitener @ to_matrices(vectors) @ whitener)

    whitened = np.vstack([whiten(inputs[rows]) for rows in slices(len(inputs))])
    ridge = Ridge(whitened.astype(np.float32, copy=False), np.ones((len(logits), 1)), STUDENT_PENALTY)
    return whiten(ridge.weights(logits)[None])


def _pass_through(perceptron: nn.Sequential, into: Tensor, out_of: Tensor) -> None:
    """Make Linear, GELU, Linear compute `out_of @ into` in its first outputs, and zero in the rest."""
    first_weight, first_bias, second_weight, second_bias = perceptron.parameters()
    units = 2 * len(into)
    first_weight[:units], first_bias[:units] = _both_signs(into), 0
    second_weight.zero_()
    second_bias.zero_()
    second_weight[: len(out_of), :units] = _both_signs(out_of.T).T


def _both_signs(rows: Tensor) -> Tensor:
    return torch.cat([rows, -rows])
