"""What a file holds, before anything is known of its convention."""

from dataclasses import dataclass, field

import numpy as np

from cortexserve.atlas import Atlas


@dataclass
class Content:
    """An array of numbers, and what its file says about it.

    `columns` and `rows` are labels: parcels, edges or subjects. `kind` is "vectors", "matrices" or
    "timeseries", and `values` is "r" or "z", where the format states them. `facts` are further columns, with
    one value for each subject. `lists_subjects` is set if a header says that the rows are subjects.
    """

    array: np.ndarray
    columns: list[str] | None = None
    rows: list[str] | None = None
    kind: str | None = None
    values: str | None = None
    ids: list[str] | None = None
    facts: dict[str, list[str]] = field(default_factory=dict)
    atlas: Atlas | None = None
    lists_subjects: bool = False
