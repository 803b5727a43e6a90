"""What the columns of a phenotype table mean, in ABIDE's and BIDS's conventions."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from cortexserve.connectomes.cohort import Cohort
from cortexserve.connectomes.formats.cells import MISSING, to_number
from cortexserve.errors import InputError

# Names as `plain` gives them. Where a table has several of one role, the earliest here is used.
ROLES = {
    "id": "participantid subid subjectid subject participant subjid subj sub srcsubjectid id ids fileid",
    "diagnosis": "dxgroup asd isasd autism diagnosis dx y label diagnosticgroup researchgroup group",
    "site": "site siteid sitename sites centre center",
    "age": "age ageatscan ageyears ageinyears",
    "sex": "sex gender",
    "mean_fd": "meanfd funcmeanfd fdmean meanframewisedisplacement fd",
    "n_timepoints": "ntimepoints timepoints nvolumes volumes",
    "session": "session sessionid ses",
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names.split()}
ASD = {"asd", "asc", "autism", "autistic", "autismspectrumdisorder", "asperger", "aspergers", "pddnos"}
ASD |= {"autisticdisorder", "autismspectrum", "aspergersyndrome", "aspergerssyndrome", "aspergersdisorder"}
CONTROL = {"control", "controls", "ctrl", "ctl", "con", "td", "tdc", "tc", "hc", "nc", "cn", "nt", "healthy"}
CONTROL |= {"typical", "neurotypical", "healthycontrol", "typicalcontrol", "typicallydeveloping", "nonasd"}
YES_OR_NO = {"1": 1.0, "yes": 1.0, "y": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "n": 0.0, "false": 0.0}
SEXES = {"m": "M", "male": "M", "man": "M", "boy": "M", "f": "F", "female": "F", "woman": "F", "girl": "F"}
UNKNOWN_CODE = re.compile(r"[-−](99+|9+[,.\s]999)([.,]0+)?")
# Any other name plays a role if its last word says so, as in `study_site`, `ScanDir ID` or `ASD_diagnosis`.
ENDINGS = {
    "id": r"(?<!site )(?<!session )(?<!family )(?<!scanner )"
    r"\b(id|subject|participant|patient)( (code|no|number))?$",
    "site": r"\b(site|centre|center)( (id|name|code|no|number))?$",
    "diagnosis": r"\b(diagnosis|dx|group)$|^(has |dx |diagnosis )?(asd|autism)( status)?$",
}
# A cohort file's `y` is autism by its format, and this mark keeps its other columns from playing a role.
COHORT_LABELS, KEPT_APART = "ASD (y)", "\0"
SAYS_AUTISM = re.compile(r"(is|has|dx|diagnosis)?(asd|autism)(dx|diagnosis|status|group)?")


@lru_cache(maxsize=8192)
def plain(text: str) -> str:
    """Lower-case letters and digits only, without a unit in brackets: `Age (years)` is `age`."""
    return re.sub(r"\(.{0,20}?\)|[\W_]", "", unicodedata.normalize("NFKC", text).lower())


def role_of(name: str) -> str | None:
    return None if name.startswith(KEPT_APART) else ROLE_OF.get(plain(name))


def columns_for(role: str, names: Collection[str], named: Mapping[str, str] | None = None) -> list[str]:
    """The columns that may play `role`, the likeliest first. `named` has the user's own choices, by role."""
    names, named = [name for name in names if not name.startswith(KEPT_APART)], named or {}
    plains = {name: plain(name) for name in names}
    if role in named:
        chosen = [name for name in names if plains[name] == plain(named[role])]
        return sorted(chosen, key=lambda name: name != named[role])[:1]
    free = [name for name in names if plains[name] not in map(plain, named.values())]
    known = [name for wanted in ROLES[role].split() for name in free if plains[name] == wanted]
    ending = ENDINGS.get(role)
    return known + [name for name in free if ending and not role_of(name) and re.search(ending, _words(name))]


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()


def interpret(
    columns: Mapping[str, Sequence[str]], ids: list[str], named: Mapping[str, str]
) -> tuple[Cohort, dict[str, str]]:
    """A table's rows as a cohort without edges, and the column that played each role.

    Its phenotype has `age`, `sex`, and other columns under their own names. `ids` name the rows in errors.
    """
    rest = {name: [_clean(cell) for cell in cells] for name, cells in columns.items()}
    roles = ("site", "n_timepoints", "mean_fd", "age", "sex")
    chosen = {role: names[0] for role in roles if (names := columns_for(role, rest, named))}
    facts = Cohort(ids, np.empty((len(ids), 0)))
    for name in columns_for("diagnosis", rest, named):
        if (labels := _labels(name, rest[name])) is not None:
            if "diagnosis" not in chosen or (labels == 1).any():
                facts.labels, chosen["diagnosis"] = labels, name
            if (labels == 1).any():
                break
    if "site" in chosen:
        spellings: dict[str, str] = {}  # NYU and nyu are one site.
        facts.sites = [
            spellings.setdefault(cell.casefold(), cell) or None for cell in rest.pop(chosen["site"])
        ]
    for role in ("n_timepoints", "mean_fd"):
        if role in chosen:
            setattr(facts, role, _measure(chosen[role], rest.pop(chosen[role]), ids))
    if "age" in chosen:
        # BIDS caps ages at "89+". Ranges such as 20-25 are no ages, but still worth having.
        ages = [cell.removesuffix("+") for cell in rest.pop(chosen["age"])]
        if 2 * sum(to_number(cell) is None for cell in ages) > sum(map(bool, ages)):
            facts.phenotype["age_group"] = _typed(ages)
        else:
            facts.phenotype["age"] = _measure(chosen["age"], ages, ids)
    if "sex" in chosen:
        is_abide = "dxgroup" in map(plain, columns_for("diagnosis", columns))
        facts.phenotype["sex"] = read_sexes(rest.pop(chosen["sex"]), is_abide)
    for name, cells in rest.items():
        if name != COHORT_LABELS:
            facts.phenotype.setdefault(name.removeprefix(KEPT_APART), _typed(cells))
    return facts, chosen


def read_sexes(cells: Sequence[str], is_abide: bool) -> np.ndarray:
    """M and F. Numbers stay, unless they are ABIDE's 1 and 2: other studies code them otherwise."""
    codes = [cell.removesuffix(".0") for cell in cells]
    known = SEXES | ({"1": "M", "2": "F"} if is_abide and "0" not in codes else {})
    return np.array([known.get(code.lower(), code) for code in codes], str)


def _clean(cell: str) -> str:
    cell = cell.strip()
    return "" if cell.lower() in MISSING or UNKNOWN_CODE.fullmatch(cell) else cell


def _typed(cells: Sequence[str]) -> np.ndarray:
    """Numbers if all are. If every comma is as in 1,234, it may mark thousands, so they stay text."""
    numbers = [to_number(cell) for cell in cells]
    commas = [bool(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell)) for cell in cells if "," in cell]
    if None in numbers or np.isinf(np.array(numbers, float)).any() or (commas and all(commas)):
        return np.array([cell[:200] for cell in cells], str)  # Every cell takes the room of the longest.
    return np.array(numbers, float)


def _measure(name: str, cells: Sequence[str], ids: Sequence[str]) -> np.ndarray:
    numbers = [to_number(cell) for cell in cells]
    if wrong := [row for row, number in enumerate(numbers) if number is None or number < 0 or number > 1e9]:
        raise InputError(
            f"Row {wrong[0] + 1} of the column {name} must be a number from 0, or n/a if it is unknown.",
            quote=examples([f"{ids[row][:40]} has {cells[row][:30]!r}" for row in wrong]) + ".",
        )
    return np.array(numbers, float)


def examples(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def _labels(name: str, cells: Sequence[str]) -> np.ndarray | None:
    """1 for ASD, 0 for a control, NaN for anyone else; None unless the name or the words say autism."""
    words = [plain(cell) if to_number(cell) is None else f"{to_number(cell):g}" for cell in cells]
    codes = set(words) - {"nan"}
    if ASD & codes or CONTROL >= codes > set():
        meanings = dict.fromkeys(ASD, 1.0) | dict.fromkeys(CONTROL, 0.0)
    elif plain(name) == "dxgroup" and all(map(str.isdecimal, codes)):  # ABIDE's own name and codes.
        meanings = {"1": 1.0, "2": 0.0}
    elif SAYS_AUTISM.fullmatch(plain(name)):
        meanings = YES_OR_NO
    else:
        return None
    if not codes & (ASD | CONTROL) and not codes <= meanings.keys():
        raise InputError(
            f"The column {name} does not show which code means ASD. Write ASD and control in it, or name it "
            "DX_GROUP (1 is ASD, 2 is control) or asd (1 is ASD, 0 is control). If it is not about autism, "
            "give it another name.",
            "ambiguous_diagnosis",
            quote=f"It holds {examples([code[:20] for code in sorted(codes)])}.",
        )
    return np.array([meanings.get(word, np.nan) for word in words]) if codes else None
