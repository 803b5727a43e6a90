"""Train a decoder from spikes to EMG, or to any other continuous output."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from cortexserve.commandline import run
from cortexserve.errors import InputError
from training.core.options import read_config, training_parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = training_parser("training.pretrain", __doc__)
    add = parser.add_argument
    add("--model", choices=["cortexfm", "stream"], help="cortexfm by default; on a CPU, choose stream")
    add("--recipe", choices=["decode", "card"], help="decode (default), or cortexfm's published recipe")
    add("--from", dest="start", metavar="CHECKPOINT", help="go on from these weights: a folder or hf:// name")
    add("--holdout", type=float, default=0.2, help="the share at each recording's end to keep unseen (0.2)")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if (options.model, options.recipe) == ("stream", "card"):
        raise InputError("The card's recipe is for cortexfm: leave --recipe out to train stream.")
    from cortexserve.recording import read_recordings
    from models.checkpoints import push_checkpoint
    from models.devices import choose_device
    from models.emg.decoders.loading import DecoderModel, load_model
    from training.core.loop import check_folder, processes, rank, train
    from training.emg.data import EmgData, training_parts
    from training.emg.inherit import inherited_data, lineage, take_weights, with_its_sizes
    from training.emg.readme import decoder_readme
    from training.emg.recipes import GOING_ON, SMALL, plan_card, plan_decode, plan_stream

    check_folder(options.out, options.resume)
    start = load_model(options.start) if options.start else None
    kind, recipe = options.model or "cortexfm", options.recipe or "decode"
    if start:
        kind, recipe = start.kind, "card" if start.scaling == "none" else "decode"
        if options.model not in (None, kind) or options.recipe not in (None, recipe):
            raise InputError(f"--from goes on with {kind} by the {recipe} recipe: drop --model and --recipe.")
    settings = read_config(options.config, SMALL[kind])
    if options.steps is not None:
        settings["steps"] = options.steps
    if start:
        settings = GOING_ON[kind] | with_its_sizes(settings, start)
    scaling = "none" if recipe == "card" else "standard"
    parts = training_parts(
        read_recordings(
            options.data, for_training=True, bin_size_s=start.layout.bin_size_s if start else None
        ),
        options.holdout,
    )
    planner = plan_stream if kind == "stream" else plan_card if recipe == "card" else plan_decode

    with processes(choose_device(options.device)) as device:
        data = inherited_data(parts, start, device) if start else EmgData(parts, scaling)
        plan = planner(data, settings, options.seed, device)
        training = {
            "recipe": recipe,
            "seed": options.seed,
            "holdout": options.holdout,
            "settings": plan.settings,
            "recordings": data.fitted_on,
        }
        if start:
            take_weights(plan.network, start)
            training |= lineage(start, data.fitted_on)
        model = DecoderModel(
            kind, data.layout, plan.sizes, plan.network, scaling, data.statistics, data.emg_units, training
        )

        def save(best: dict[str, float]) -> None:
            metrics = {f"validation_{name}": best[name] for name in ("r2", "loss") if name in best}
            metrics["step"] = best["step"]
            model.save(options.out, metrics, decoder_readme(model, metrics))

        job = replace(plan.job, save=save, identity=plan.settings | {"--from": training.get("from")})
        best = train(job, plan.schedule, seed=options.seed, out=options.out, resume=options.resume)
        if rank() == 0:
            print(f"Saved {options.out}: validation R² {best['r2']:.3f} at step {best['step']}.")
            if options.push_to_hub:
                print(f"Pushed to {push_checkpoint(options.out, options.push_to_hub)}")


if __name__ == "__main__":
    run(main)
