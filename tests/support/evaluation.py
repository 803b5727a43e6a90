"""Very small checkpoints, trained in a moment, for the tests of evaluating, bundling and importing."""

import torch
from sklearn.metrics import r2_score

from models.emg.decoders.loading import DecoderModel
from models.emg.scaling import measure_units, standard_scaling
from training.core.loop import train
from training.emg.data import EmgData
from training.emg.recipes import plan_card, plan_stream
from training.evaluate.days import shared_days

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


def split_days(recordings, layout, training, calibration_s):
    [days], skipped = shared_days(recordings, [(layout, training)], calibration_s)
    return days, skipped


def held_out_r2(model, recording):
    """Each muscle's R² on the last fifth, by the network itself on the day's own z-scores."""
    seen = len(recording) * 4 // 5
    inputs = standard_scaling(measure_units(recording.spikes[:seen], recording.bin_size_s))(recording.spikes)
    output = model.network(torch.from_numpy(inputs)[None])[1][0].detach().numpy()
    estimate = output * model.emg_units.scale + model.emg_units.mean
    return r2_score(recording.emg[seen:], estimate[seen:], multioutput="raw_values")
