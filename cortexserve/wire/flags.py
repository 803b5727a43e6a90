"""Every QC flag: how much it matters, what it means, and what to do about it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Severity = Literal["note", "warning", "broken"]


class Flag(NamedTuple):
    """A `note` asks for nothing, and a `warning` for a look. A `broken` scan gets no prediction, and enters
    no fit, offset, cluster or accuracy."""

    severity: Severity
    meaning: str
    advice: str


_EXPORT = "Export Pearson's r or its Fisher z, or give the time series."

# The gravest come first. Where a scan has several flags, the first here is given as the cause.
FLAGS = {
    "constant_edges": Flag(
        "broken", "All edges are one number.", "Extract the time series again, and check the atlas image."
    ),
    "partial_correlation": Flag("broken", "The values look like partial correlations.", _EXPORT),
    "thresholded": Flag("broken", "Weak or negative edges were removed.", _EXPORT),
    "scaled_values": Flag("broken", "The values look like covariances, or z times a constant.", _EXPORT),
    "too_many_missing": Flag(
        "broken",
        "Too many parcels are flat or missing to fill in.",
        "Check the field of view and the registration, or leave the scan out.",
    ),
    "too_short": Flag(
        "broken", "The scan is so short that its edges are mostly chance.", "Add runs, or leave the scan out."
    ),
    "shuffled_edges": Flag(
        "broken",
        "The edges have no anatomical pattern: they are shuffled, or of another atlas.",
        "Check the atlas and the order of its parcels.",
    ),
    "unknown_order": Flag(
        "broken",
        "The edges fit none of the known orders, or not the one that was named.",
        "Give matrices with parcel names, or check the order.",
    ),
    "unlike_training": Flag(
        "warning",
        "The scan is unlike those that the model knows from its site, as from another pipeline or atlas.",
        "Check the site's name, add the scans as a new site, or train on your own data.",
    ),
    "global_signal_regression": Flag(
        "warning",
        "The global signal is far weaker than in the training data.",
        "Process the scans without global signal regression, or add them as a new site.",
    ),
    "high_motion": Flag(
        "warning",
        "Mean framewise displacement is above 0.5 mm.",
        "Leave the scan out, or show that the results hold without it.",
    ),
    "short_scan": Flag(
        "warning",
        "The scan has under 100 time points, so its edges are noisy.",
        "Add runs if there are any, and check that the groups' scans are equally long.",
    ),
    "high_error": Flag(
        "warning",
        "The reconstruction error is far above that of held-out training subjects.",
        "Look at the image for artefacts, starting with the worst parcels.",
    ),
    "noise_parcel": Flag(
        "warning", "A parcel's edges look like those of noise.", "Look for signal dropout in that parcel."
    ),
    "flat_parcel": Flag(
        "warning",
        "A parcel's signal is constant, as outside the field of view.",
        "Check the field of view and the brain mask.",
    ),
    "missing_parcel": Flag(
        "warning",
        "A parcel has no edges. They were filled in and left out of the error.",
        "Check the coverage of that parcel, and draw no conclusion about it.",
    ),
    "missing_edges": Flag(
        "warning",
        "Single edges are missing. They were filled in and left out of the error.",
        "Find the step that removed them, and export the whole matrix.",
    ),
    "duplicate": Flag(
        "warning",
        "Another scan in the same request or cohort has the same edges.",
        "Find out whose scan it is, and keep one copy.",
    ),
    "unknown_site": Flag(
        "note", "The site has no offset, so none was removed.", "Add the site from ten or more subjects."
    ),
    "training_scan": Flag(
        "note",
        "The model was trained on this scan, so its prediction and QC look better than a new scan's would.",
        "Judge the model on other scans, or by cross-validation.",
    ),
}


def by_severity(flags: Iterable[str]) -> list[str]:
    """The gravest first."""
    return sorted(flags, key=list(FLAGS).index)


def severity(flags: Iterable[str]) -> Severity | None:
    """That of the gravest flag."""
    return next((FLAGS[flag].severity for flag in by_severity(flags)), None)


def withholding_flag(flags: Iterable[str]) -> str | None:
    """The gravest of the flags that leave a scan without a prediction."""
    causes = (flag for flag in flags if FLAGS[flag].severity == "broken" or flag == "unlike_training")
    return next(iter(by_severity(causes)), None)


def why_withheld(flags: Iterable[str]) -> str | None:
    """That flag's name, meaning and advice."""
    flag = withholding_flag(flags)
    return flag and f"{flag}: {FLAGS[flag].meaning} {FLAGS[flag].advice}"


def headline(scans: Sequence[Sequence[str]]) -> str | None:
    """The gravest flag that most scans have, with its advice, to be read before any result.

    Faults that each spare most scans, but together break most or leave them no prediction, count as one.
    A site without an offset is no fault.
    """
    counts = Counter(flag for flags in scans for flag in flags if flag != "unknown_site")
    causes = Counter(cause for flags in scans if (cause := withholding_flag(flags)))
    half, of_all = len(scans) / 2, f"of {len(scans):,} scans"
    if causes.total() > half:
        flag, count = max(sorted(causes.items()), key=lambda item: item[1])
        start = f"{causes.total():,} {of_all} get no prediction, {count:,} of them for {flag}"
        start = f"{count:,} {of_all} are flagged {flag}" if count == causes.total() else start
    elif shared := by_severity(flag for flag, count in counts.items() if count > half):
        flag = shared[0]
        start = f"{counts[flag]:,} {of_all} are flagged {flag}"
    else:
        return None
    return f"{start}. {FLAGS[flag].meaning} {FLAGS[flag].advice}"


def describe_flags(scans: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The fields of an answer that explain these scans' flags."""
    raised = {name: FLAGS[name] for name in by_severity({flag for flags in scans for flag in flags})}
    return {
        "shared_fault": headline(scans),
        "flag_meanings": {name: flag.meaning for name, flag in raised.items()},
        "flag_severities": {name: flag.severity for name, flag in raised.items()},
        "flag_advice": {name: flag.advice for name, flag in raised.items()},
    }
