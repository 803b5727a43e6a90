"""What a model predicts: one of two named groups, or a continuous measure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from cortexserve.cohort import Cohort
from cortexserve.connectomes.formats.columns import ASD, CONTROL, plain, role_of
from cortexserve.errors import InputError

MOST_NAMED, MOST_DESCRIBED = 12, 20


@dataclass(frozen=True)
class Target:
    """The column `name`. `groups` is the case and then the control, or None for a continuous measure."""

    name: str
    groups: tuple[str, str] | None = None

    @property
    def kind(self) -> str:
        return "groups" if self.groups else "continuous"

    @property
    def measure(self) -> str:
        return "auc" if self.groups else "r"

    @property
    def is_autism(self) -> bool:
        return self.groups is not None and plain(self.groups[0]) in ASD and plain(self.groups[1]) in CONTROL

    @property
    def title(self) -> str:
        return "{} against {}".format(*self.groups) if self.groups else self.name

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """A model's outputs as the probability of the case group, or as the measure itself."""
        return expit(outputs) if self.groups else outputs

    def values(self, cohort: Cohort) -> np.ndarray:
        """For each scan, 1 for a case and 0 for a control, or the measure. NaN is anything else."""
        if self == AUTISM:
            return cohort.labels
        found = find_column(cohort, self.name)
        column = columns(cohort)[found] if found else np.full(len(cohort), np.nan)
        if not self.groups:
            return column.astype(float) if is_numeric(column) else np.full(len(cohort), np.nan)
        words = np.array([_key(word) for word in as_words(column)])
        return np.select([words == _key(group) for group in self.groups], [1.0, 0.0], np.nan)

    def labelled(self, cohort: Cohort) -> Cohort:
        """The cohort with this target's groups as its `labels`, which splits and offsets follow."""
        if self == AUTISM:
            return cohort
        labels = self.values(cohort) if self.groups else np.empty(0)
        return replace(cohort, labels=labels, phenotype={"diagnosis": _autism(cohort)} | cohort.phenotype)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "groups": self.groups and list(self.groups)}


# The target of `Cohort.labels`.
AUTISM = Target("diagnosis", ("ASD", "control"))


def columns(cohort: Cohort) -> dict[str, np.ndarray]:
    """All that is known of the scans by name, as numbers or text. A column with no value is left out."""
    own = {
        "diagnosis": _autism(cohort),
        "site": np.array([site or "" for site in cohort.sites]),
        "mean_fd": cohort.mean_fd,
        "n_timepoints": cohort.n_timepoints,
    }
    every = own | cohort.phenotype
    return {name: c for name, c in every.items() if (np.isfinite(c) if is_numeric(c) else c != "").any()}


def _autism(cohort: Cohort) -> np.ndarray:
    return np.select([cohort.labels == 1, cohort.labels == 0], ["ASD", "control"], "")


def is_numeric(column: np.ndarray) -> bool:
    return column.dtype.kind in "fiub"


def as_words(column: np.ndarray) -> list[str]:
    """With "" for what is unknown, and 1.0 as 1."""
    if not is_numeric(column):
        return [str(word) for word in column]
    return [f"{value:.12g}" if np.isfinite(value) else "" for value in column.astype(float)]


def find_column(cohort: Cohort, name: str) -> str | None:
    """The column that a user means: letter case aside, and `AGE_AT_SCAN` for what the reader calls `age`."""
    names = list(columns(cohort))
    alike = (other for other in names if plain(other) == plain(name))
    role = role_of(name)
    # Many words stand for a diagnosis, and they need not be about the same thing.
    renamed = role if role in names and (role != "diagnosis" or plain(name) == "dxgroup") else None
    return name if name in names else next(alike, renamed)


def require_column(cohort: Cohort, name: str) -> str:
    if found := find_column(cohort, name):
        return found
    raise InputError(
        f"No scan has a value in a column named {name[:60]}. Check the name, and give the phenotype table.",
        "unknown_column",
        quote=f"The columns are: {_some(list(columns(cohort)), 40) or 'none'}.",
    )


def choose_target(cohort: Cohort, name: str | None = None, groups: Sequence[str] | None = None) -> Target:
    """The target that the options ask for. With neither, it is autism."""
    if groups is not None:
        groups = [groups] if isinstance(groups, str) else [str(group) for group in groups]
        if len({_key(group) for group in groups}) != 2 or len(groups) != 2:
            raise InputError("Give two different groups: the case, and then the control.", "bad_target")
    if name is None and groups is None:
        return AUTISM
    name = _column_with(cohort, groups or []) if name is None else require_column(cohort, name)
    column = columns(cohort)[name]
    if groups is None and is_numeric(column):
        return Target(name)
    counts = Counter(word for word in as_words(column) if word)
    spellings = {_key(word): word for word, _ in reversed(counts.most_common())}
    listing = f"It holds: {_some([f'{word} ({count:,})' for word, count in counts.most_common()])}."
    if not (groups := groups or _case_and_control(list(spellings.values()))):
        raise InputError(
            f"The column {name} holds text, so name the two groups to compare with",
            "bad_target",
            option="groups",
            value="CASE CONTROL",
            quote=listing,
        )
    for group in groups:
        if _key(group) not in spellings:
            raise InputError(f"No scan has {group[:60]} in the column {name}.", "bad_target", quote=listing)
    return Target(name, (spellings[_key(groups[0])], spellings[_key(groups[1])]))


def offered_targets(cohort: Cohort, fewest: int = 5) -> list[Target]:
    """The comparisons that the table suggests: each group of `fewest` scans against its column's controls."""
    offers = []
    for name, column in cohort.phenotype.items():
        counts = Counter(word for word in as_words(column) if word)
        words = [word for word, count in counts.most_common() if count >= fewest]
        control = next((word for word in words if plain(word) in CONTROL), None)
        if control is None and role_of(name) == "diagnosis" and len(words) > 1:
            control = min(words[:2]) if is_numeric(column) else words[1]
        if control and len(counts) <= MOST_NAMED:
            offers += [Target(name, (word, control)) for word in words if word != control]
    return offers


def describe_columns(cohort: Cohort) -> list[dict[str, Any]]:
    """Each column's `name` and `kind`, and the count of each of its `values` if they are few."""
    described = []
    for name, column in columns(cohort).items():
        counts = Counter(word for word in as_words(column) if word)
        values = dict(counts.most_common()) if len(counts) <= MOST_DESCRIBED else {}
        described.append({"name": name, "kind": "number" if is_numeric(column) else "text", "values": values})
    return described


def same_target(first: Target, second: Target) -> bool:
    """Whether a model of one predicts the other, though its column may have another name."""
    if first.groups and second.groups:
        words = [list(map(_key, groups)) for groups in (first.groups, second.groups)]
        return words[0] == words[1] or (first.is_autism and second.is_autism)
    return first.groups == second.groups and plain(first.name) == plain(second.name)


def _column_with(cohort: Cohort, groups: Sequence[str]) -> str:
    wanted = {_key(group) for group in groups}
    names = [name for name, column in columns(cohort).items() if wanted <= set(map(_key, as_words(column)))]
    if len(names) != 1:
        raise InputError(
            f"{len(names) or 'No'} columns hold both groups. Name the one to use with",
            "bad_target",
            option="target",
            value="COLUMN",
        )
    return names[0]


def _case_and_control(words: list[str]) -> list[str] | None:
    """Two words in that order, if just one of them means a control."""
    controls = [word for word in words if plain(word) in CONTROL | {"no", "false"}]
    return sorted(words, key=controls.__contains__) if (len(words), len(controls)) == (2, 1) else None


def _key(word: str) -> str:
    return word.strip().casefold().removesuffix(".0")


def _some(names: list[str], most: int = MOST_NAMED) -> str:
    return ", ".join(name[:60] for name in names[:most]) + ", ..." * (len(names) > most)
