"""Choosing among the files of one subject, session and task.

A pipeline writes each run many times over. One file is taken for each run, and only files that differ in
nothing but their run and their form are averaged.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from cortexserve.connectomes.discovery.filenames import IMAGES, PARCELLATED, READABLE, SYNONYMS, Name
from cortexserve.errors import InputError

RUNS = ("acq", "dir", "run")
FORMS = ("space", "cohort", "res", "den", "stat")  # The same signal, sampled or summed up another way.
# The values show these whatever a file is called, so a name that states one need not be believed.
EVIDENT_MEASURES = re.compile("partial|covariance|precision")

Choices = str | Iterable[str] | Mapping[str, str]


class Selection(dict[str, list[str]]):
    """The values wanted of each entity, from terms such as `desc=simple`, which commas may join."""

    def __init__(self, choices: Choices | None = None) -> None:
        if isinstance(choices, Mapping):
            choices = [f"{key}={value}" for key, value in choices.items()]
        text = choices if isinstance(choices, str) else ",".join(choices or ())
        for term in text.replace(",", " ").split():
            if not (match := re.fullmatch(r"([a-z]+)[=-](?:\1-)?(.+)", term.lower())):
                raise InputError(
                    "Select files by an entity of their names, as in", option="select", value="task=rest"
                )
            self.setdefault(SYNONYMS.get(match[1], match[1]), []).append(_label(match[2]))

    @property
    def apart(self) -> list[str]:
        """Where several values of an entity are wanted, each gives scans of its own."""
        return [key for key, values in self.items() if len(values) > 1 and key not in RUNS]

    def apply(self, names: list[Name], passed: dict[Path, str]) -> list[Name]:
        """Those that have no other value. A name without the entity stays."""
        for key, wanted in self.items():
            values = {name.entities[key] for name in names if key in name.entities}
            if absent := set(wanted) - set(map(_label, values)):
                have = ", ".join(sorted(values)[:10]) or "none"
                raise InputError(
                    f"No scan has the selected {key} in its name.",
                    "nothing_selected",
                    quote=f"You selected {min(absent)}, and they have {have}.",
                )
            for name in names:
                if key in name.entities and _label(name.entities[key]) not in wanted:
                    passed[name.path] = f"Its {key} is {name.entities[key]}, which was not selected."
            names = [name for name in names if name.path not in passed]
        return names


def _label(value: str) -> str:
    return value.lower().lstrip("0") or "0"


def choose(
    names: list[Name], selection: Selection, passed: dict[Path, str]
) -> tuple[list[Name], InputError | None]:
    """A file for each run; or the rivals, and an error that names the entity which would settle it."""
    if conflict := _conflict([{"pipeline": name.entities.get("pipeline", "")} for name in names], names[0]):
        return names, conflict
    ranks = {name.path: _rank(name, selection) for name in names}
    # The first places of a rank hold for the whole scan: no run is made up for by another atlas or measure.
    best = min(rank[:4] for rank in ranks.values())
    runs = defaultdict(list)
    for name in names:
        if ranks[name.path][:4] == best:
            runs[frozenset((key, name.entities[key]) for key in RUNS if key in name.entities)].append(name)
    finalists = []
    for run, copies in runs.items():
        if any(run < other and "acq" not in dict(other - run) for other in runs):
            # XCP-D also writes all runs joined, under the same name without `run`.
            passed |= {name.path: "It joins runs that are read one by one." for name in copies}
        else:
            first = min(ranks[name.path] for name in copies)
            finalists.append([name for name in copies if ranks[name.path] == first])

    # A name that only adds entities to another, as an echo's does, is a variant of that one.
    variants = [_variant(name) for copies in finalists for name in copies]
    plainest = [one for one in variants if not any(other.items() < one.items() for other in variants)]
    finalists = [[name for name in copies if _variant(name) in plainest] for copies in finalists]
    conflict = _conflict(plainest, names[0])
    chosen = [name for copies in finalists for name in (copies if conflict else copies[:1])]
    for name in names:
        if name not in chosen:
            passed.setdefault(name.path, _why_not(name, chosen))
    return chosen, conflict


def _rank(name: Name, selection: Selection) -> tuple[int, ...]:
    """Lowest for the file to read."""
    entities, space = name.entities, name.entities.get("space", "")
    return (
        sum(key not in entities for key in selection if key not in RUNS),
        0 if name.is_schaefer100 else 3 if name.form == "image" else 2 if "atlas" in entities else 1,
        not name.is_pearson or problem_of(name) is not None,
        name.form == "image" and not space,  # fMRIPrep names no space for the scanner's own.
        name.extension not in READABLE,
        name.form != "matrix",
        name.extension in PARCELLATED,
        entities.get("part", "mag") != "mag",
        bool(re.search("volumes|smooth|aroma", entities.get("desc", "").lower())),
        0 if space.startswith("MNI152NLin6") else 1 if space.startswith("MNI") else 2,
        "fisher" not in name.measure,
    )


def _variant(name: Name) -> dict[str, str]:
    """The entities in which two files must agree to be the same data."""
    understood = {"sub", "ses", "task", *RUNS, *FORMS}
    if name.is_schaefer100:
        understood |= {"atlas", "scale"}
    if name.entities.get("desc", "").lower() in (name.measure, "mean"):
        understood.add("desc")
    return {key: value for key, value in name.entities.items() if key not in understood}


def _conflict(variants: list[dict[str, str]], example: Name) -> InputError | None:
    for key in dict.fromkeys(key for variant in variants for key in variant):
        if len(values := {variant.get(key, "") for variant in variants}) > 1:
            return InputError(
                f"One scan's files differ in {key}, so they cannot be averaged. Keep one, or several as "
                "scans of their own, with",
                "ambiguous_files",
                option="select",
                value=[f"{key}={value}" for value in sorted(values - {""})[:6]],
                quote=f"One of them is {example.path.name}.",
            )
    return None


def _why_not(name: Name, chosen: list[Name]) -> str:
    rival = max(chosen, key=lambda other: len(name.entities.items() & other.entities.items()))
    keys = [key for key, value in name.entities.items() if rival.entities.get(key) != value]
    return f"{rival.path.name} is read instead. They differ in {', '.join(keys) or 'form'}."


def is_same_run(name: Name, companion: Name) -> bool:
    """Whether a companion is of this run, with no entity of the processing that says otherwise."""
    own, other = name.entities, companion.entities
    return (
        all(own.get(key) == other.get(key) for key in ("ses", "task", *RUNS))
        and all(own[key] == other[key] for key in own.keys() & other.keys() - {"atlas", "desc", *FORMS})
        and set(name.words) - {"confounds"} >= set(companion.words) - {"confounds"}
    )


def problem_of(name: Name) -> InputError | None:
    """A fault that a name states, and that the content could not show."""
    if name.form == "matrix" and not name.is_pearson and not EVIDENT_MEASURES.search(name.measure):
        text = "Its name says that it is not Pearson's correlation. Give that, or the time series."
    elif name.extension in IMAGES and not name.entities.get("space", "MNI").startswith("MNI"):
        text = "Its name says that it is not in MNI space. Give the image in MNI152NLin6Asym."
    elif name.extension in IMAGES and name.entities.get("part", "mag") != "mag":
        text = "Its name says that it is not the magnitude image. Give the one with part-mag."
    else:
        return None
    return InputError(text, "unusable_file")
