"""The models on a GPU, beside the stock forward pass and torch.compile. Needs no web packages.

python -m benchmarks.gpu [decode] [train] [cortex]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.stock import StockWindow, random_model, with_stock_encoder
from benchmarks.table import heading, row, timings
from cortexserve.simulate.recordings import simulate_recording
from models.connectome.cortex.fast import FastCortex
from models.connectome.cortex.network import Cortex, CortexConfig
from models.emg.decoders.cortexfm.fast import on_triton
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.tuning import Graphed
from training.core.step import Stepper
from training.emg.data import EmgData
from training.emg.objectives import CardObjective, Pretraining
from training.emg.recipes import COMPILE_FROM_STEPS, plan_card, plan_decode

CUDA = torch.device("cuda")


def measure(name: str, call: Callable[[], object], items: int) -> None:
    """Each call is waited for, so that launching it counts too."""
    torch.cuda.reset_peak_memory_stats()
    times = timings(lambda: (call(), torch.cuda.synchronize()), seconds=0.7, warm_up=6)
    row(name, times, items, torch.cuda.max_memory_allocated() / 2**20)


@torch.no_grad()
def compare(
    title: str, stock: nn.Module, ours: Callable[[Tensor], tuple[Tensor, ...]], batch: Tensor
) -> None:
    heading(f"{title}, batch {len(batch)}")
    measure("stock, float32", partial(stock, batch), len(batch))
    with torch.autocast("cuda", torch.bfloat16):
        measure("stock, bf16", partial(stock, batch), len(batch))
    with torch.autocast("cuda", torch.float16):
        compiled = torch.compile(stock, mode="reduce-overhead", dynamic=False)
        measure("torch.compile with CUDA graphs, float16", partial(compiled, batch), len(batch))
    ours(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours(batch)
    measure("cortexserve", graph.replay, len(batch))
    from_host = partial(Graphed(ours, batch[0], [len(batch)]), batch.cpu())
    measure("cortexserve, with the copies from and to the host", from_host, len(batch))


def decode() -> None:
    network = random_model("cortexfm").network.to(CUDA)
    assert isinstance(network, CortexFM)
    ours = on_triton(Shortcut(network))
    for size in (1, 64):
        compare("cortexfm", StockWindow(network).eval(), ours, torch.randn(size, 64, 64, device=CUDA))


def cortex() -> None:
    with CUDA:
        network = Cortex(CortexConfig()).eval()
    compare(
        "cortex",
        network,
        FastCortex(network, torch.float16, triton=True),
        torch.randn(256, 4950, device=CUDA),
    )


def train() -> None:
    heading("cortexfm, training step at batch 8")
    recordings, random = [simulate_recording(seconds=200)], np.random.default_rng(0)
    settings = {"steps": COMPILE_FROM_STEPS}
    card = plan_card(EmgData(recordings, "none"), settings, 0, CUDA)
    stock = CardObjective(
        with_stock_encoder(CortexFM(card.job.objective.data.layout, card.sizes)),
        card.job.objective.data,
        Pretraining(),
    ).to(CUDA)
    optimizer = torch.optim.AdamW(stock.parameters(), 3e-4, fused=True)

    def stock_step(objective: Callable[[Tensor], dict[str, Tensor]]) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = objective(card.job.sample(random, 8)[0].to(CUDA))["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()

    measure("stock, bf16, the card's recipe", partial(stock_step, stock), 8)
    compiled = torch.compile(stock, mode="reduce-overhead", dynamic=False)
    measure("torch.compile with CUDA graphs, the card's recipe", partial(stock_step, compiled), 8)
    default = plan_decode(EmgData(recordings, "standard"), settings | {"teacher_steps": 1}, 0, CUDA)
    for name, plan in (("the card's recipe", card), ("the default recipe", default)):
        stepper = Stepper(plan.job.objective.train(), plan.job.groups, plan.schedule, CUDA)
        measure(f"cortexserve, {name}", lambda s=stepper, p=plan: s(0, p.job.sample(random, 8)), 8)


def main(parts: list[str]) -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU here, so the GPU figures are not measured.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in (decode, train, cortex):
        if not parts or part.__name__ in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
