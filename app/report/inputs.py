"""Files and a phenotype table as one cohort, with everything that was left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cortexserve.atlas import Atlas
from cortexserve.cohort import Cohort
from cortexserve.connectomes.phenotype import Phenotype, join_phenotype
from cortexserve.connectomes.reader import read_connectomes


class ReaderOptions(NamedTuple):
    values: str | None = None
    order: str = "auto"
    tr: float | None = None
    confounds: bool = True
    atlas_image: Path | None = None


@dataclass
class Inputs:
    """`unreadable` gives each such file its reason."""

    cohort: Cohort
    unreadable: dict[str, str] = field(default_factory=dict)
    rows_without_subject: list[str] = field(default_factory=list)
    subjects_without_row: list[str] = field(default_factory=list)


def read_inputs(
    paths: Sequence[Path], table: Phenotype | None, options: ReaderOptions, atlas: Atlas | None, **more: Any
) -> Inputs:
    """`more` goes to `read_connectomes`."""
    cohort, failures = read_connectomes(paths, atlas=atlas, **options._asdict(), **more)
    inputs = Inputs(cohort, {_valid(str(path)): _valid(reason) for path, reason in failures})
    if table:
        inputs.cohort, inputs.rows_without_subject, lacking = join_phenotype(cohort, table)
        inputs.subjects_without_row = [_valid(name) for name in lacking]
    inputs.cohort.ids = [_valid(name) for name in inputs.cohort.ids]
    inputs.cohort.sites = [site and _valid(site) for site in inputs.cohort.sites]
    return inputs


def _valid(name: str) -> str:
    """A file's name need not be valid Unicode, and then could be written nowhere."""
    return name.encode(errors="replace").decode()
