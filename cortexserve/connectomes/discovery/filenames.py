"""What a file's name says, by the general grammar of BIDS: `key-value` entities, then a suffix."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

TABLES = (".csv", ".tsv", ".txt", ".1d", ".dat", ".xlsx")
ARRAYS = (".npy", ".npz", ".mat")
IMAGES = (".nii.gz", ".nii")
PARCELLATED = (".pconn.nii", ".ptseries.nii")
READABLE = TABLES + ARRAYS + PARCELLATED + IMAGES

EXTENSION = re.compile(r"(\.[dp](tseries|conn|scalar|label)\.nii|\.[^.]+\.gz|\.[^.]+)$")
ENTITY = re.compile(r"([a-z]+)-(.+)")
SYNONYMS = {"seg": "atlas", "meas": "stat", "measure": "stat"}
MATRIX_SUFFIXES = {"relmat", "conmat", "connectivity", "connectome", "correlations"}
# DPABI puts what a file holds before its subject. These are the same in BIDS's words.
DPABI = {
    "ROICorrelation_FisherZ": ("relmat", {"stat": "pearsonfisherz"}),
    "ROICorrelation": ("relmat", {"stat": "pearsoncorrelation"}),
    "ROISignals": ("timeseries", {}),
    "ROI_OrderKey": ("order", {}),
    "ROI_CenterOfMass": ("centres", {}),
}
DPABI_NAME = re.compile(f"({'|'.join(DPABI)})_(.+)")


@dataclass
class Name:
    """`subject` is empty if the name gives none. `words` are what is neither an entity nor the suffix."""

    path: Path
    stem: str
    extension: str
    subject: str
    entities: dict[str, str]
    words: tuple[str, ...]
    suffix: str

    @cached_property
    def person(self) -> tuple[tuple[str, ...], str, bool]:
        """The study's folder, the subject, and whether that has a folder. Studies may share labels."""
        folders = self.path.parts[:-1]
        if self.subject not in folders:
            return folders, self.subject, False
        study = folders[: folders.index(self.subject)]
        return study[:-2] if "pipeline" in self.entities else study, self.subject, True

    @cached_property
    def form(self) -> str | None:
        """Whether the name promises a "matrix", a "timeseries" or an "image" of one."""
        if self.extension in PARCELLATED:
            return "matrix" if self.extension == ".pconn.nii" else "timeseries"
        if self.extension in IMAGES:
            return "image" if self.suffix == "bold" else None
        if self.extension not in READABLE or self.accompanies:
            return None
        return "matrix" if self.suffix in MATRIX_SUFFIXES else {"timeseries": "timeseries"}.get(self.suffix)

    @cached_property
    def accompanies(self) -> str | None:
        """Which kind of companion to a scan the name promises."""
        if self.extension == ".json":
            is_sidecar = self.suffix in ("timeseries", "bold") and self.entities.get("desc") != "confounds"
            return "sidecar" if is_sidecar else None
        if self.extension not in (".tsv", ".csv"):
            return None
        if "confounds" in (self.suffix, self.entities.get("desc"), *self.words):
            return "confounds"
        return {"motion": "motion", "outliers": "outliers", "qc": "qc", "quality": "qc"}.get(self.suffix)

    @cached_property
    def measure(self) -> str:
        """The measure of connectivity that a matrix's name states, in lower case."""
        if self.form == "timeseries":
            return ""
        described = self.entities.get("desc", "").lower()
        states = re.search("pearson|partial|spearman|covariance|precision|tangent", described)
        return self.entities.get("stat", "").lower() or (described if states else "")

    @property
    def is_pearson(self) -> bool:
        return not self.measure or self.measure.startswith(("pearson", "correlation", "fisher"))

    @cached_property
    def is_schaefer100(self) -> bool:
        atlas = self.entities.get("atlas", "").lower()
        if "schaefer" not in atlas:
            return atlas.startswith("4s156")
        # Some tools give the size an entity of its own. XCP-D once wrote 100 parcels in 17 networks as 117.
        sizes = " ".join([atlas, *(self.entities.get(key, "") for key in ("scale", "desc", "res"))])
        return bool(re.search(r"(?<!\d)(100|117)(?!\d)", sizes.replace("2018", " ")))


def extension(path: Path) -> str:
    found = EXTENSION.search(path.name.lower())
    return found[0] if found else ""


def parse(path: Path) -> Name:
    ending = extension(path)
    stem = path.name[: len(path.name) - len(ending)]
    if dpabi := DPABI_NAME.fullmatch(stem):
        suffix, stated = DPABI[dpabi[1]]
        return Name(path, stem, ending, dpabi[2], dict(stated), (), suffix)
    entities, words, suffix = {}, [], ""
    for word in stem.split("_"):
        words += [suffix] * bool(suffix)
        entity = ENTITY.fullmatch(word)
        suffix = "" if entity else word
        if entity:
            entities[SYNONYMS.get(entity[1], entity[1])] = entity[2]
    name = Name(
        path, stem, ending, f"sub-{entities['sub']}" if "sub" in entities else "", entities, (), suffix
    )
    if not name.subject and entities.keys() & {"ses", "task", "run"} and (name.form or name.accompanies):
        name.subject, words = "_".join(words), []  # As in p01_task-rest_timeseries.
    name.words = tuple(words)
    if name.subject in (folders := path.parts[:-1]):
        study = folders[: folders.index(name.subject)]
        if study[-2:-1] == ("derivatives",):  # One study's pipelines hold the same people.
            entities["pipeline"] = study[-1]
    return name
