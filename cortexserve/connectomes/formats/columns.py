"""What the columns of a phenotype table mean, in ABIDE's and BIDS's conventions."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cortexserve.connectomes.formats.cells import MISSING, to_number
from cortexserve.errors import InputError

# Names as `plain` gives them. Where a table has several of one role, the earliest here is used.
ROLES = {
    "id": "participantid subid subjectid subject participant subjid subj sub srcsubjectid id ids fileid",
    "diagnosis": "dxgroup diagnosis dx asd isasd autism y label diagnosticgroup researchgroup group",
    "site": "site siteid sitename sites centre center",
    "age": "age ageatscan ageyears ageinyears",
    "sex": "sex gender",
    "mean_fd": "meanfd funcmeanfd fdmean meanframewisedisplacement fd",
    "n_timepoints": "ntimepoints timepoints nvolumes volumes",
    "session": "session sessionid ses",
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names.split()}
ASD = {"asd", "asc", "autism", "autistic", "autismspectrumdisorder", "asperger", "aspergers", "pddnos"}
CONTROL = {"control", "controls", "ctrl", "ctl", "con", "td", "tdc", "tc", "hc", "nc", "cn", "nt", "healthy"}
CONTROL |= {"typical", "neurotypical", "healthycontrol", "typicalcontrol", "typicallydeveloping", "nonasd"}
YES_OR_NO = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
SEXES = {"m": "M", "male": "M", "man": "M", "boy": "M", "f": "F", "female": "F", "woman": "F", "girl": "F"}
ABIDE_MISSING = re.compile(r"[-−]9[,.\s]?999([.,]0+)?")


@dataclass
class Facts:
    """The fields of a Cohort that a table can give, for each of its rows."""

    labels: np.ndarray
    sites: list[str | None]
    n_timepoints: np.ndarray
    mean_fd: np.ndarray
    phenotype: dict[str, np.ndarray]


def plain(text: str) -> str:
    """Lower-case letters and digits only, without a unit in brackets: `Age (years)` is `age`."""
    return re.sub(r"\(.{0,20}?\)|[\W_]", "", unicodedata.normalize("NFKC", text).lower())


def role_of(name: str) -> str | None:
    return ROLE_OF.get(plain(name))


def columns_for(role: str, names: Sequence[str]) -> list[str]:
    """The columns that may play `role`, the likeliest first."""
    return [name for wanted in ROLES[role].split() for name in names if plain(name) == wanted]


def interpret(columns: Mapping[str, Sequence[str]], count: int) -> Facts:
    """Diagnosis, site, scan length and motion; `age` and `sex`; and other columns under their own names."""
    rest = {name: [_clean(cell) for cell in cells] for name, cells in columns.items()}
    chosen = {role: names[0] for role in ROLES if (names := columns_for(role, list(rest)))}
    unknown = np.full(count, np.nan)
    facts = Facts(unknown.copy(), [None] * count, unknown.copy(), unknown.copy(), {})
    for name in columns_for("diagnosis", list(rest)):
        if (labels := _labels(name, rest[name])) is not None:
            facts.labels = labels
            # A column with further diagnoses stays, so that clusters can be set against them.
            if np.isfinite(labels).sum() == sum(map(bool, rest[name])):
                del rest[name]
            break
    if "site" in chosen:
        spellings: dict[str, str] = {}  # NYU and nyu are one site.
        facts.sites = [
            spellings.setdefault(cell.casefold(), cell) or None for cell in rest.pop(chosen["site"])
        ]
    for role in ("n_timepoints", "mean_fd"):
        if role in chosen:
            setattr(facts, role, _measure(chosen[role], rest.pop(chosen[role])))
    if "age" in chosen:
        # BIDS caps ages at "89+". Ranges such as 20-25 are no ages, but still worth having.
        ages = [cell.removesuffix("+") for cell in rest.pop(chosen["age"])]
        if 2 * sum(to_number(cell) is None for cell in ages) > sum(map(bool, ages)):
            facts.phenotype["age_group"] = _typed(ages)
        else:
            facts.phenotype["age"] = _measure(chosen["age"], ages)
    if "sex" in chosen:
        is_abide = any(plain(name) == "dxgroup" for name in columns)
        facts.phenotype["sex"] = read_sexes(rest.pop(chosen["sex"]), is_abide)
    facts.phenotype |= {name: _typed(cells) for name, cells in rest.items() if name not in facts.phenotype}
    return facts


def read_sexes(cells: Sequence[str], is_abide: bool) -> np.ndarray:
    """M and F. Numbers stay, unless they are ABIDE's 1 and 2: other studies code them otherwise."""
    codes = [cell.removesuffix(".0") for cell in cells]
    known = SEXES | ({"1": "M", "2": "F"} if is_abide and "0" not in codes else {})
    return np.array([known.get(code.lower(), code) for code in codes], str)


def _clean(cell: str) -> str:
    cell = cell.strip()
    return "" if cell.lower() in MISSING or ABIDE_MISSING.fullmatch(cell) else cell


def _typed(cells: Sequence[str]) -> np.ndarray:
    """Numbers if all are. If every comma is as in 1,234, it may mark thousands, so they stay text."""
    numbers = [to_number(cell) for cell in cells]
    commas = [bool(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell)) for cell in cells if "," in cell]
    if None in numbers or np.isinf(np.array(numbers, float)).any() or (commas and all(commas)):
        return np.array([cell[:200] for cell in cells], str)  # Every cell takes the room of the longest.
    return np.array(numbers, float)


def _measure(name: str, cells: Sequence[str]) -> np.ndarray:
    numbers = [to_number(cell) for cell in cells]
    for row, number in enumerate(numbers, 1):
        if number is None or number < 0 or number > 1e9:
            raise InputError(
                f"Row {row} of the column {name} must be a number from 0, or n/a if it is unknown."
            )
    return np.array(numbers, float)


def _labels(name: str, cells: Sequence[str]) -> np.ndarray | None:
    """1 for ASD, 0 for a control, NaN for anyone else; None if the column is not about ASD."""
    column, words = plain(name), [plain(cell) for cell in cells]
    says_asd = column in ("asd", "isasd", "autism", "y")
    if says_asd and YES_OR_NO.keys() >= set(words) - {""}:
        return np.array([YES_OR_NO.get(word, np.nan) for word in words])
    if ASD & set(words) or CONTROL >= set(words) - {""} > set():
        return np.array([1.0 if word in ASD else 0.0 if word in CONTROL else np.nan for word in words])
    numbers = _typed(cells)
    if numbers.dtype != float:
        if column != "dxgroup" and not says_asd:
            return None
    elif not (codes := set(numbers[np.isfinite(numbers)])):
        return None
    elif column == "dxgroup" and codes <= {1, 2}:
        return 2 - numbers
    elif column != "dxgroup" and not column.endswith("group") and codes <= {0, 1}:
        return numbers
    raise InputError(
        f"The column {name} does not show which code means ASD. Write ASD and control in it, or name it "
        "DX_GROUP (1 is ASD, 2 is control) or asd (1 is ASD, 0 is control). If it is no diagnosis, give it "
        "another name.",
        "ambiguous_diagnosis",
    )
