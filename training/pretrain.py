"""Train a decoder from spikes to EMG."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from cortexserve.commandline import run
from cortexserve.errors import InputError
from training.core.options import read_config, training_parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = training_parser("training.pretrain", __doc__)
    add = parser.add_argument
    add("--model", choices=["cortexfm", "stream"], default="cortexfm")
    add("--recipe", choices=["decode", "card"], default="decode", help="card: cortexfm's published recipe")
    add("--holdout", type=float, default=0.2, help="the share at each recording's end to keep unseen (0.2)")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if (options.model, options.recipe) == ("stream", "card"):
        raise InputError("The card's recipe is for cortexfm: leave --recipe out to train stream.")
    from cortexserve.recording import read_recordings
    from models.checkpoints import push_checkpoint
    from models.devices import choose_device
    from models.emg.decoders.loading import DecoderModel
    from training.core.loop import check_folder, processes, rank, train
    from training.emg.data import EmgData, training_parts
    from training.emg.readme import decoder_readme
    from training.emg.recipes import SMALL, plan_card, plan_decode, plan_stream

    check_folder(options.out, options.resume)
    settings = read_config(options.config, SMALL[options.model])
    if options.steps is not None:
        settings["steps"] = options.steps
    scaling = "none" if options.recipe == "card" else "standard"
    data = EmgData(training_parts(read_recordings(options.data, for_training=True), options.holdout), scaling)
    planner = plan_stream if options.model == "stream" else plan_card if scaling == "none" else plan_decode

    with processes(choose_device(options.device)) as device:
        plan = planner(data, settings, options.seed, device)
        training = {
            "recipe": options.recipe,
            "seed": options.seed,
            "holdout": options.holdout,
            "settings": plan.settings,
            "recordings": data.fitted_on,
        }
        model = DecoderModel(
            options.model,
            data.layout,
            plan.sizes,
            plan.network,
            scaling,
            data.statistics,
            data.emg_units,
            training,
        )

        def save(best: dict[str, float]) -> None:
            metrics = {f"validation_{name}": best[name] for name in ("r2", "loss") if name in best}
            metrics["step"] = best["step"]
            model.save(options.out, metrics, decoder_readme(model, metrics))

        job = replace(plan.job, save=save)
        best = train(job, plan.schedule, seed=options.seed, out=options.out, resume=options.resume)
        if rank() == 0:
            print(f"Saved {options.out}: validation R² {best['r2']:.3f} at step {best['step']}.")
            if options.push_to_hub:
                print(f"Pushed to {push_checkpoint(options.out, options.push_to_hub)}")


if __name__ == "__main__":
    run(main)
