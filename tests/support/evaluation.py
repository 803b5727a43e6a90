"""Very small checkpoints, trained in a moment, for the tests of evaluating, bundling and importing."""

import torch

from models.emg.decoders.loading import DecoderModel
from training.core.loop import train
from training.emg.data import EmgData
from training.emg.recipes import plan_card, plan_stream

CPU = torch.device("cpu")
CORTEXFM_SIZES = {
    "width": 16,
    "heads": 2,
    "layers": 2,
    "feedforward": 24,
    "projection": 8,
    "positions": 6,
    "window": 4,
    "dropout": 0.0,
    "attention_dropout": 0.0,
}
SETTINGS = {
    "stream": {"width": 16, "hidden": 16, "layers": 1, "window": 24, "batch_size": 16},
    "cortexfm": CORTEXFM_SIZES | {"batch_size": 48, "contrastive_weight": 0.0},
}


def quick_model(kind, recordings, steps):
    """`stream` by its own recipe or `cortexfm` by the card's, fitted on the whole of `recordings`."""
    scaling, recipe, planner = (
        ("standard", "decode", plan_stream) if kind == "stream" else ("none", "card", plan_card)
    )
    data = EmgData(recordings, scaling)
    plan = planner(data, SETTINGS[kind] | {"steps": steps, "warmup_steps": 10, "learning_rate": 1e-2}, 0, CPU)
    train(plan.job, plan.schedule, seed=0)
    training = {"recipe": recipe, "recordings": data.fitted_on}
    return DecoderModel(
        kind, data.layout, plan.sizes, plan.network, scaling, data.statistics, data.emg_units, training
    )
