"""The results in plain words: what was found, what to do, and what a reader must know to judge them."""

import re
from typing import Any

import numpy as np

from models.connectome.analysis.study import Study
from models.connectome.analysis.tables import TABLES
from models.connectome.covariates import MOTION
from models.connectome.fitting.offsets import site_confounding
from models.connectome.statistics.prediction import FOLDS, RESTLESS, STILL
from models.connectome.target import AUTISM, is_numeric

MEASURES = {"auc": "AUC", "r": "r"}
MOST_OFFERED = 3
SLIGHT = 0.1  # An r that explains a hundredth of the variance.
FEW_PEOPLE, FEW_IN_GROUP = 100, 30

Summary = dict[str, Any]


def findings(study: Study, summary: Summary) -> list[str]:
    lines = [*_headline(study, summary), *_accuracy(study, summary), *_motion(study, summary)]
    if effects := summary["effects"]:
        edges, networks = effects["edges"], effects["networks"]
        lines.append(
            f"Adjusted for {listing(['site', *study.options.covariates])}, {edges['fdr']:,} of "
            f"{edges['tested']:,} edges are linked to {study.sample.target.name} at a false discovery rate "
            f"of 5%, and {edges['fwe']:,} at a family-wise p under 0.05."
            + f" Among {networks['tested']:,} network pairs, the counts are {networks['fdr']:,} and "
            f"{networks['fwe']:,}." * (networks["tested"] > 1)
        )
    if study.clusters:
        lines.append(study.clusters.finding)
    counts = ", ".join(f"{flag} {count:,}" for flag, count in summary["flags"].items())
    flagged = f"Flagged scans: {summary['flagged']:,} of {summary['scans']:,}"
    return [*lines, f"{flagged} ({counts})." if counts else f"{flagged}."]


def _headline(study: Study, summary: Summary) -> list[str]:
    if not (result := summary["result"]):
        untested = f"Nothing was tested: {study.sample.target.name} varies within no site."
        return [f"{untested} Any accuracy may only tell the scanners apart."] if study.prediction else []
    target, measure, (low, high) = study.sample.target, MEASURES[result["measure"]], result["interval"]
    claim = "tell {} from {}".format(*target.groups) if target.groups else f"predict {target.name}"
    verdict = f"The connectomes {claim} better than chance"
    if result["p"] >= 0.05:
        verdict = f"There is no clear sign that the connectomes {claim} beyond chance"
    lines = [
        f"{verdict}: {measure} {result['value']:.2f} within sites (95% interval {low:.2f} to {high:.2f}, "
        f"p = {result['p']:.2g}, {result['people']:,} people). Chance is {result['chance']:g}."
    ]
    if others := summary["baselines"][1:]:
        own, rival = summary["baselines"][0], others[-1]
        names = rival["predictors"].split(" + ")
        within = f" and {rival['within_sites']:.2f} within sites" if names != ["site"] else ""
        lines.append(
            f"With no connectome, {listing(names)} alone give{'s' * (len(names) == 1)} an {measure} of "
            f"{rival['pooled']:.2f} over all people{within}. Over all people, the predictions give "
            f"{own['pooled']:.2f}."
        )
    return lines


def _accuracy(study: Study, summary: Summary) -> list[str]:
    pooled, target = (summary["accuracy"] or {}).get("pooled"), study.sample.target
    if not pooled or pooled[target.measure] is None:
        return []
    if not target.groups:
        return [
            f"The predictions of {target.name} are off by {pooled['mae']:.3g} on average, where always "
            f"answering the mean is off by {pooled['mae_of_mean']:.3g}."
        ]
    return [
        f"At a probability of 0.5, accuracy is {pooled['accuracy']:.0%}, where always naming the larger "
        f"group gives {pooled['majority_rate']:.0%}. Sensitivity ({target.groups[0]}) is "
        f"{pooled['sensitivity']:.0%}, and specificity ({target.groups[1]}) is {pooled['specificity']:.0%}."
    ]


def _motion(study: Study, summary: Summary) -> list[str]:
    if not (found := summary["motion_dependence"]):
        return []
    verdict = "follows" if _follows_motion(found) else "shows no clear link to"
    line = f"The prediction {verdict} head motion (r = {found['r']:z.2f}, p = {found['p']:.2g})."
    if len(controls := found["controls"]) == 2 and (groups := study.sample.target.groups):
        line += (
            f" Of the {groups[1]} group, {controls['restless']['as_case']:.0%} of those who moved over "
            f"{RESTLESS} mm are predicted as {groups[0]}, and {controls['still']['as_case']:.0%} of those "
            f"under {STILL} mm."
        )
    return [line]


def _follows_motion(found: Summary) -> bool:
    return found["p"] < 0.05 and abs(found["r"]) > SLIGHT


def advice(study: Study, summary: Summary) -> list[str]:
    cohort, result, target, lines = study.files.cohort, summary["result"], study.sample.target, []
    phenotype = cohort.phenotype
    for offer in summary["targets_offered"][:MOST_OFFERED]:
        column, case, control = (_quoted(word) for word in (offer["name"], *offer["groups"]))
        lines.append(
            f"To compare {offer['groups'][0]} with {offer['groups'][1]}, run again with --target {column} "
            f"--groups {case} {control}{' and no checkpoint' * study.model.scored}."
        )
    if not summary["target"] and not lines:
        numbers = [name for name, column in phenotype.items() if is_numeric(column) and name != "session"]
        lines.append(
            "Nothing was predicted or tested. Give a phenotype table, and name one of its columns with "
            "--target" + (f", such as {_quoted(numbers[0])}." if numbers else ".")
        )
    if proposed := TABLES["exclude"](study)["status"].count("proposed"):
        lines.append(
            f"Look at the {proposed:,} flagged scan{'s' * (proposed > 1)} that exclude.tsv proposes to leave "
            "out. Delete the rows that you want to keep, and run again with --exclude exclude.tsv."
            + " Other flagged scans are already out, are the copy that stays, or share a site’s fault."
            * (proposed < summary["flagged"])
        )
    if summary["unreadable"] or summary["subjects_without_row"] or study.unmatched:
        lines.append("Check the files and ids in problems.tsv: they could not be read or matched.")
    if not result:
        return lines
    if not np.isfinite(cohort.mean_fd).any():
        lines.append(
            "Add each scan's mean FD to the table: head motion can pass for an effect, and is unknown."
        )
    elif (found := summary["motion_dependence"]) and _follows_motion(found):
        adjusted = any(term.column == MOTION for term in study.model.covariates)
        remedy = "--max-fd 0.2" if adjusted else "a model that has mean_fd as a covariate"
        lines.append(f"See whether the result holds with {remedy}.")
    if result["p"] >= 0.05:
        lines.append("Draw no conclusion from single predictions or from the top edges: they may be noise.")
        return lines
    rivals = [
        row["predictors"]
        for row in summary["baselines"][1:]
        if row["predictors"] in set(phenotype) - set(study.options.covariates)
        and abs(row["within_sites"] - result["chance"]) > (result["interval"][1] - result["interval"][0]) / 2
    ]
    if rivals:
        lines.append(
            f"{target.name} also goes with {listing(rivals)}. See whether the result holds with --covariates "
            f"{' '.join(map(_quoted, sorted({*rivals, *study.options.covariates} - {MOTION})))}."
        )
    return [*lines, "Confirm the result in another sample before you rely on it."]


def notes(study: Study, summary: Summary) -> list[str]:
    sample, target, lines = study.sample, study.sample.target, list(study.notes)
    kept, steps = sample.cohort, [step["step"] for step in study.flow.steps]
    for step in study.flow.steps[steps.index("Kept") + 1 :]:
        if step["left_out"]:
            lines.append(
                f"{step['step']}: {step['left_out']:,} of {len(kept):,} scans, left out of the tests."
            )
    if site_confounding(np.where(sample.person >= 0, kept.labels, np.nan), kept.sites):
        lines.append(
            f"Site is confounded with {target.name} in this cohort. Only the results within sites are free "
            "of that: pooled figures may only tell the scanners apart, and offsets from all subjects take "
            "part of the effect out of the predictions and the harmonised edges."
        )
    asked, explained = len(sample) or target != AUTISM, study.notes and study.model.scored
    if asked and not summary["result"] and not explained and sample.support(within_sites=True) < FOLDS:
        needed = f"{FOLDS} people in each group" if target.groups else f"{2 * FOLDS} people"
        lines.append(f"{target.title} was not tested: that needs {needed} at sites where it varies.")
    if (result := summary["result"]) and study.prediction:
        tested = study.prediction.sample
        if result["people"] < FEW_PEOPLE or tested.support(within_sites=True) < FEW_IN_GROUP:
            lines.append("The sample is small: a real effect is easily missed, and a chance one looks large.")
    if not target.groups and len(codes := sorted(set(sample.values), reverse=True)) == 2:
        lines.append(
            f"{target.name} has two values, and was taken as a measure. To compare them as groups, add "
            f"--groups {codes[0]:g} {codes[1]:g}, with the cases first."
        )
    if study.options.max_fd and (gaps := int(np.isnan(kept.mean_fd).sum())):
        lines.append(f"Scans with no mean FD, which were kept: {gaps:,}.")
    return lines


def listing(names: list[str]) -> str:
    names = ["motion" if name == MOTION else name for name in names]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _quoted(word: str) -> str:
    """As one word of a command that a reader may paste."""
    return word if re.fullmatch(r"[\w.+-]+", word) else "'" + word.replace("'", "'\\''") + "'"
