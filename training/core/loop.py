"""The training loop that every model shares: validation, logs, checkpoints and resuming."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from cortexserve.commandline import progress_bar
from cortexserve.errors import TrainingError
from cortexserve.files import replacing
from models.checkpoints import CONFIG, fingerprint
from training.core.step import Schedule, Stepper

RESUME = "resume.pt"
LOG_EVERY = 20


@dataclass(frozen=True)
class Job:
    """What is particular to one model's training.

    objective: a module, already on the device, that turns a batch into losses (see `Stepper`).
    groups: parameter groups, each with `params` as a list and its peak `lr` (see `Stepper`).
    sample: draws a batch of the given size, as CPU tensors with the batch axis first.
    validate: scores the objective's present weights; the highest "score" wins.
    save: writes the objective's present weights as a checkpoint, given their validation metrics.
    identity: whatever else a resumed run must share with the interrupted one, by name.
    """

    objective: nn.Module
    groups: Sequence[dict[str, Any]]
    sample: Callable[[np.random.Generator, int], Sequence[Tensor]]
    validate: Callable[[], dict[str, float]]
    save: Callable[[dict[str, float]], None] = lambda metrics: None
    identity: dict[str, Any] = field(default_factory=dict)


@contextmanager
def processes(device: torch.device) -> Iterator[torch.device]:
    """Join the other processes if torchrun started this one, and yield this process's device."""
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    )
    try:
        yield device
        distributed.barrier()  # a process that left early would cut the others off
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    """This process's number under torchrun. Only process 0 writes files."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def check_folder(out: Path, resume: bool) -> None:
    """Refuse to overwrite a checkpoint, or to resume a finished run."""
    if (out / RESUME).exists():
        if not resume:
            raise TrainingError(f"{out} holds an interrupted run: add --resume, or choose another --out.")
    elif (out / CONFIG).exists():
        raise TrainingError(f"{out} already holds a finished checkpoint: choose another --out.")


def train(
    job: Job, schedule: Schedule, *, seed: int, out: Path | None = None, resume: bool = False
) -> dict[str, float]:
    """Train, leave the best weights in `job.objective`, and return their validation metrics.

    With `out`, logs, checkpoints and the state to resume from are written there.
    """
    if distributed.is_initialized() and schedule.batch_size % distributed.get_world_size():
        raise TrainingError(f"batch_size {schedule.batch_size} must divide evenly among the processes.")
    run = _Run(job, schedule, seed)
    if out:
        check_folder(out, resume)
        if (out / RESUME).exists():
            run.restore(out / RESUME)
    out = None if rank() else out
    with ExitStack() as stack:
        bar = progress_bar()
        bar.disable |= not out
        task = stack.enter_context(bar).add_task("training", total=schedule.steps, completed=run.step)
        board = stack.enter_context(_tensorboard(out / "logs", run.step)) if out else None
        saved_at = time.monotonic()
        while run.step < schedule.steps:
            had_best = bool(run.best)
            try:
                figures = run.advance()
            except TrainingError:
                if out:
                    run.save_best()
                raise
            if board:
                for name, value in figures.items():
                    board.add_scalar(name, value, run.step)
            bar.update(task, completed=run.step, description=f"loss {figures['train/loss']:.4f}")
            due = time.monotonic() - saved_at >= schedule.save_every_s or bool(run.best) != had_best
            if out and due and run.step < schedule.steps:
                run.store(out / RESUME)
                saved_at = time.monotonic()
    job.objective.load_state_dict(run.best_weights)
    job.objective.eval()
    if out:
        job.save(run.best)
        (out / RESUME).unlink(missing_ok=True)
    return run.best


def _tensorboard(folder: Path, step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=step + 1)


class _Run:
    """The state of a run: everything that resuming must bring back."""

    def __init__(self, job: Job, schedule: Schedule, seed: int) -> None:
        self.job, self.schedule, self.seed = job, schedule, seed
        self.stepper = Stepper(job.objective, job.groups, schedule, job.groups[0]["params"][0].device)
        self.step = 0
        self.best: dict[str, float] = {}
        self.best_weights: dict[str, Tensor] = {}

    def advance(self) -> dict[str, float]:
        """Take a few steps, validate if it is due, and return the figures to log."""
        every = self.schedule.validate_every
        due = min(self.schedule.steps, (self.step // every + 1) * every)
        # Seeding by step makes a resumed run repeat the uninterrupted one, with no generator state to keep.
        random = np.random.default_rng([self.seed, self.step])
        torch.manual_seed(int(random.integers(2**62)) + rank())
        self.job.objective.train()
        history = []
        for step in range(self.step, min(due, self.step + LOG_EVERY)):
            losses = self.stepper(step, self.job.sample(random, self.schedule.batch_size))
            history.append(torch.stack([loss.float() for loss in losses.values()]))
        self.step += len(history)
        means = torch.stack(history).mean(0).tolist()
        figures = {f"train/{name}": mean for name, mean in zip(losses, means, strict=True)}
        self._require_finite(figures)
        if self.step == due:
            figures |= {f"validation/{name}": value for name, value in self._validate().items()}
        return figures

    def _validate(self) -> dict[str, float]:
        self.job.objective.eval()
        self.stepper.swap_averages()
        with torch.no_grad():
            metrics = self.job.validate()
        self._require_finite(metrics)
        if not self.best or metrics["score"] > self.best["score"]:
            self.best = {**metrics, "step": self.step}
            self.best_weights = self._weights()
        self.stepper.swap_averages()
        return metrics

    def _require_finite(self, figures: dict[str, float]) -> None:
        if not all(map(math.isfinite, figures.values())):
            raise TrainingError(
                f"The loss is no longer finite at step {self.step}, so training stopped. Any checkpoint "
                "in the output folder is the last good one. Try a lower learning rate."
            )

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.job.objective.state_dict().items()}

    def _identity(self) -> dict[str, Any]:
        """What must not change between a run and its resumption. Buffers hold the data and its statistics."""
        return {
            **self.job.identity,
            **asdict(self.schedule),
            "seed": self.seed,
            "learning rate": self.stepper.peak_rates,
            "model size": [list(weight.shape) for weight in self.stepper.weights],
            "data": fingerprint(dict(self.job.objective.named_buffers())),
        }

    def store(self, path: Path) -> None:
        """Write the state to resume from, then the best checkpoint so far."""
        state = {
            "identity": self._identity(),
            "step": self.step,
            "weights": self.job.objective.state_dict(),
            "averages": self.stepper.averages,
            "optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers],
            "best": self.best,
            "best_weights": self.best_weights,
        }
        with replacing(path) as scratch:
            torch.save(state, scratch)
        self.save_best()

    def save_best(self) -> None:
        if self.best:
            live = self._weights()
            self.job.objective.load_state_dict(self.best_weights)
            self.job.save(self.best)
            self.job.objective.load_state_dict(live)

    def restore(self, path: Path) -> None:
        state = torch.load(path, map_location=self.stepper.device, weights_only=True)
        if "optimizers" not in state:
            raise TrainingError("An older version began this run: finish it there, or choose another --out.")
        changed = [name for name, value in self._identity().items() if state["identity"].get(name) != value]
        if changed:
            raise TrainingError(
                f"The interrupted run had another {', '.join(changed)}: repeat its command with --resume."
            )
        self.job.objective.load_state_dict(state["weights"])
        for optimizer, saved in zip(self.stepper.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.stepper.averages = state["averages"]
        self.step, self.best, self.best_weights = state["step"], state["best"], state["best_weights"]
