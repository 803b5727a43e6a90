"""The recipes for training `cortex`."""

import math
from dataclasses import dataclass

from cortexserve.errors import InputError
from training.core.step import Schedule


@dataclass(frozen=True)
class Recipe:
    """`teacher` turns on what sets the default apart: see teacher.py.

    steps: 0 takes `epochs` passes over the real subjects instead.
    inner_share: the training subjects kept aside to choose the checkpoint and set the QC reference.
    synthetic: how many resampled connectomes the teacher scores.
    """

    teacher: bool = False
    steps: int = 0
    epochs: int = 30
    batch_size: int = 32
    backbone_rate: float = 5e-6
    head_rate: float = 5e-4
    warmup_share: float = 0.05
    weight_decay: float = 1e-4
    gradient_clip: float = 0.0
    reconstruction_weight: float = 0.1
    validations: int = 30
    inner_share: float = 0.1
    synthetic: int = 0
    save_every_s: float = 120.0

    def __post_init__(self) -> None:
        if min(self.batch_size, self.validations, self.steps or self.epochs) < 1:
            raise InputError("batch_size, validations and epochs must be at least 1.")
        if not 0 < self.inner_share <= 0.5:
            raise InputError("inner_share must be above 0 and at most 0.5.")

    def schedule(self, subjects: int) -> Schedule:
        steps = self.steps or self.epochs * math.ceil(subjects / self.batch_size)
        return Schedule(
            steps=steps,
            batch_size=self.batch_size,
            warmup_steps=math.ceil(self.warmup_share * steps),
            weight_decay=self.weight_decay,
            gradient_clip=self.gradient_clip,
            validate_every=math.ceil(steps / self.validations),
            save_every_s=self.save_every_s,
        )


RECIPES = {
    "teacher": Recipe(
        teacher=True,
        steps=200,
        batch_size=64,
        backbone_rate=1e-6,
        head_rate=3e-6,
        gradient_clip=1.0,
        reconstruction_weight=10.0,
        validations=8,
        synthetic=2000,
    ),
    "card": Recipe(),
}

SMALL = {
    "stem": 128,
    "tokens": 4,
    "width": 256,
    "layers": 2,
    "heads": 4,
    "feedforward": 256,
    "reconstructor": 128,
}
