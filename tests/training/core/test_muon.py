import pytest
import torch

from training.core import step
from training.core.muon import Muon, orthogonalise
from training.core.step import Schedule, Stepper


def test_the_update_keeps_the_singular_vectors_and_evens_out_their_values():
    matrices = torch.randn(3, 20, 30, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalise(matrices) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    torch.testing.assert_close(middle, values.diag_embed(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(12, 20), (16, 16)])
def test_it_takes_the_steps_of_torchs_muon(shape):
    torch.manual_seed(0)
    start = [torch.randn(shape), torch.randn(shape[::-1])]
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    optimizers = (
        Muon([{"params": ours, "lr": torch.tensor(0.02)}], 0.1, torch.float32),
        torch.optim.Muon(theirs, 0.02, weight_decay=0.1),
    )
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(one)
            one.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()  # torch's rounds to bf16


@pytest.mark.parametrize(("has_it", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_multiplies_in_bf16_only_if_it_has_the_instructions(monkeypatch, has_it, dtype):
    class Objective(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).square().mean()}

    monkeypatch.setattr(step, "cpu_has_bf16", lambda: has_it)
    used = []
    monkeypatch.setattr("training.core.muon.orthogonalise", lambda given: used.append(given.dtype) or given)
    objective = Objective(4, 4)
    groups = [
        {"params": [objective.weight], "lr": 0.1, "muon": True},
        {"params": [objective.bias], "lr": 0.1},
    ]
    stepper = Stepper(objective, groups, Schedule(1, 2, 0, 0.0, cpu_bf16=True), torch.device("cpu"))
    assert [stepper(0, [torch.ones(2, 4)])["loss"].dtype, *used] == [dtype, dtype]
