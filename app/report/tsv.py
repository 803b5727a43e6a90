"""The results' tables as TSV files that are safe to open in a spreadsheet."""

from pathlib import Path
from typing import Any, TextIO

import pandas as pd

SHORT_NOTICE = "research only, not diagnosis"
FORMULA_STARTS = ("=", "+", "-", "@")


def write_tsv(file: Path | TextIO, table: pd.DataFrame) -> None:
    """The notice is a column, since a line above the header would trip most programs that read TSV."""
    texts = {name: table[name].map(_cell, "ignore") for name in table.select_dtypes(exclude="number")}
    table.assign(**texts, notice=SHORT_NOTICE).to_csv(
        file, sep="\t", na_rep="n/a", float_format="%.6g", index=False, lineterminator="\n"
    )


def _cell(value: Any) -> str:
    text = " ".join(value) if isinstance(value, list) else str(value)
    # One row a line, whatever a name holds; and a spreadsheet would run text that starts like a formula.
    text = " ".join(text.replace("\t", " ").splitlines())
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
