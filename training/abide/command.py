"""Train a connectome model on a cohort. It is for research, not diagnosis."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortexserve.commandline import between
from cortexserve.connectomes.options import add_reading_options
from cortexserve.errors import InputError
from training.core.options import override, read_config, training_parser

if TYPE_CHECKING:
    import torch

    from cortexserve.cohort import Cohort
    from models.connectome.base import ConnectomeModel
    from models.connectome.target import Target
    from training.abide.cross_validation import Fit

FEWEST_SUBJECTS = 12


@dataclass(frozen=True)
class TangentSettings:
    embedding: int = 256


def parse(arguments: Sequence[str] | None) -> Namespace:
    parser = training_parser("training.abide", __doc__)
    add = parser.add_argument
    add("--model", choices=("cortex", "tangent"), default="cortex")
    add("--recipe", choices=("teacher", "card"), default="teacher", help="how to train cortex")
    add("--phenotype", type=Path, metavar="TABLE", help="diagnosis, site, age and sex by subject")
    add_reading_options(add)
    parser.add_study()
    add("--holdout", type=between(0.0, 0.5), default=0.2, help="the share kept for scoring; 0 trains on all")
    add("--offsets", choices=("all", "controls", "none"), default="all", help="whom site offsets come from")
    parser.add_flag("--cross-validate", "also report five folds of subjects, and of sites")
    parser.add_flag("--skip-sites-out", "cross-validate over subjects only, in half the time")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    from models.checkpoints import push_checkpoint
    from models.connectome.fitting.offsets import check_offsets
    from models.connectome.fitting.splits import count_subjects
    from models.devices import choose_device
    from training.abide.reading import read_study
    from training.core.loop import check_folder, processes, rank

    check_folder(options.out, options.resume)
    cohort, target, covariates = read_study(options)
    if count_subjects(cohort) < FEWEST_SUBJECTS:
        raise InputError(f"Training needs at least {FEWEST_SUBJECTS} different subjects.", "too_few_subjects")
    check_offsets(cohort, options.offsets)
    with processes(choose_device(options.device)) as device:
        _train(cohort, target, covariates, options, device)
        if options.push_to_hub and not rank():
            print(f"Pushed to {push_checkpoint(options.out, options.push_to_hub)}")


def fitter(
    options: Namespace, edges: int, device: "torch.device", **study: Any
) -> tuple["Fit", dict[str, Any]]:
    """A function that fits the chosen model to a cohort, and its settings. `study` may give the `target`
    and the `covariates`."""
    from models.connectome.cortex.network import CortexConfig
    from models.connectome.tangent.fit import fit_tangent
    from training.abide.cortex import fit_cortex
    from training.abide.recipes import RECIPES, SMALL

    common = {"offsets": options.offsets, "seed": options.seed}
    if options.model == "tangent":
        (settings,) = override(read_config(options.config, {}), TangentSettings())
        if settings.embedding < 1:
            raise InputError("embedding must be at least 1.")
        return partial(fit_tangent, width=settings.embedding, **common, **study), common
    sizes, recipe = override(read_config(options.config, SMALL), CortexConfig(), RECIPES[options.recipe])
    sizes, recipe = replace(sizes, edges=edges), replace(recipe, steps=options.steps or recipe.steps)
    fit = partial(fit_cortex, sizes=sizes, recipe=recipe, device=device, **common, **study)
    return fit, {"recipe": options.recipe, **asdict(recipe), **common}


def _train(
    cohort: "Cohort", target: "Target", covariates: list[str], options: Namespace, device: "torch.device"
) -> None:
    from models.connectome.base import NOTICE
    from models.connectome.fitting.splits import hold_out
    from models.connectome.loading import save_connectome_model
    from training.abide.cross_validation import cross_validate, held_out, summarise
    from training.abide.readme import connectome_readme, describe_subjects, results_table
    from training.core.loop import rank

    fit, settings = fitter(options, cohort.vectors.shape[1], device, target=target, covariates=covariates)
    training, unseen = hold_out(cohort, options.holdout) if options.holdout else (cohort, None)
    metrics = {"training": settings, "training_subjects": describe_subjects(training, target)}
    if options.cross_validate:
        report = cross_validate(cohort, fit, options.offsets, not options.skip_sites_out, target)
        metrics["cross_validation"] = report
        if not rank():
            print(f"Cross-validation\n\n{results_table(report)}\n", flush=True)

    def save(model: "ConnectomeModel") -> None:
        if model.metrics:
            metrics["inner_split"] = model.metrics
        if unseen:
            metrics["held_out"] = summarise(unseen, held_out(model, training, unseen), None, target)
        save_connectome_model(options.out, model, metrics, connectome_readme(model, metrics))

    if options.model == "cortex":
        fit(training, out=options.out, resume=options.resume, save=save)
    elif not rank():
        save(fit(training))
    if not rank():
        if unseen:
            print(f"Held-out subjects\n\n{results_table(metrics['held_out'])}\n")
        print(f"Wrote {options.out}. {NOTICE}")
