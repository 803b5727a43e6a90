"""The connectomes in `.npy`, `.npz` and `.mat` files. Nothing is ever unpickled."""

import re
from pathlib import Path

import numpy as np

from cortexserve.atlas import Atlas, triangle_side
from cortexserve.connectomes.formats.columns import COHORT_LABELS, KEPT_APART, plain, read_sexes, role_of
from cortexserve.connectomes.formats.content import Content
from cortexserve.connectomes.formats.limits import MOST_SUBJECTS, check_size, check_zip, parsing
from cortexserve.connectomes.formats.matlab import read_mat
from cortexserve.errors import InputError

# Variable names, the likeliest first, with the kind of array and of values that each implies.
VARIABLES = {
    "X": (None, None),
    "vectors": ("vectors", None),
    "matrices": ("matrices", None),
    "Z": ("matrices", "z"),  # CONN
    "ROICorrelation_FisherZ": ("matrices", "z"),  # DPABI
    "ROICorrelation": ("matrices", "r"),
    "ROISignals": ("timeseries", None),
    "timeseries": ("timeseries", None),
}
PARCEL_NAMES = ("names", "parcels", "parcelnames", "labels", "regions", "roinames", "roilabels", "rois")
ATLAS_VARIABLES = ("parcels", "parcel_networks", "parcel_centroids")
RENAMED = "phenotype_"  # Before a column whose own name would mean something else in a cohort file.
PICKLED = (
    "holds Python objects, which are not safe to load. Save numbers as floats, and text with .astype(str)."
)


def read_arrays(path: Path, limit: int) -> Content:
    suffix = path.suffix.lower()
    if suffix == ".mat":
        return _choose(read_mat(path, limit))
    with parsing(f"a NumPy {suffix} file"):
        check_size(path.stat().st_size, limit)
        variables = _read_npz(path, limit) if suffix == ".npz" else {"array": _read_npy(path)}
    return _choose(variables)


def _read_npy(path: Path) -> np.ndarray:
    try:
        if path.stat().st_size > 2**20:  # Mapping saves memory, but takes longer than reading a small file.
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        if "object" in str(error).lower():
            raise InputError(f"The file {PICKLED}", "unreadable_file") from None
        raise


def _read_npz(path: Path, limit: int) -> dict[str, np.ndarray]:
    check_zip(path, limit)
    variables = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                array = np.asarray(file[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                # Leaving these out would silently change a result; `site_names` only names `site_idx`.
                if name in VARIABLES or role_of(name) or plain(name) in PARCEL_NAMES or len(file.files) == 1:
                    raise InputError(f"The array {name[:40]} {PICKLED}", "unreadable_file") from None
                continue
            check_size(array.size, limit)  # Items of no size cost the file nothing.
            variables[name] = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    return variables


def _choose(variables: dict[str, np.ndarray]) -> Content:
    """The one array that is the data, with the names and facts beside it."""
    numeric = {
        name: array for name, array in variables.items() if array.dtype.kind in "fiu" and array.size > 5
    }
    name = next((name for name in VARIABLES if name in numeric), None)
    if name is None:
        largest = max((array.size for array in numeric.values()), default=0)
        rivals = [name for name, array in numeric.items() if 4 * array.size > largest and not role_of(name)]
        are_subjects = len(rivals) > 1 and all(re.search(r"\d", name) for name in rivals)
        if are_subjects and len({numeric[name].shape for name in rivals}) == 1:
            return Content(np.array([numeric[name] for name in rivals]), ids=rivals)
        if len(rivals) != 1:
            raise InputError(
                f"The file has {len(rivals) or 'no'} arrays that could be the connectomes. Name the "
                "right one vectors, matrices or timeseries.",
                "ambiguous_array" if rivals else "wrong_shape",
            )
        name = rivals[0]
    kind, values = VARIABLES.get(name, (None, None))
    content = Content(numeric[name], kind=kind, values=values)
    if name == "X" and content.array.ndim == 2 and {"y", "site", "subject"} & variables.keys():
        content.kind = "vectors"
    others = {key: array for key, array in variables.items() if key != name and array.dtype.kind in "fiubU"}
    if content.kind == "vectors":
        content.atlas = _stored_atlas(others, triangle_side(content.array.shape[-1]))
    for key, array in list(others.items()):
        fits = (
            plain(key) in PARCEL_NAMES and array.dtype.kind == "U" and array.size in content.array.shape[-2:]
        )
        if fits and content.kind != "vectors" and len(set(array.ravel())) > 3:  # `labels` may be diagnoses.
            content.columns = others.pop(key).ravel().tolist()
    if name == "Z":
        _trim_conn(content, others)
    else:
        content.facts = _facts(others)
    return content


def _stored_atlas(variables: dict[str, np.ndarray], count: int | None) -> Atlas | None:
    """Take a cohort file's atlas out of its variables."""
    if "parcels" not in variables or variables["parcels"].shape != (count,):
        return None
    parcels, networks, centroids = (variables.pop(name, np.empty(0)) for name in ATLAS_VARIABLES)
    return Atlas(
        f"parcels{count}",
        tuple(map(str, parcels)),
        tuple(map(str, networks)) if networks.shape == parcels.shape else ("all",) * len(parcels),
        centroids if centroids.shape == (count, 3) and centroids.dtype.kind == "f" else None,
    )


def _trim_conn(content: Content, variables: dict[str, np.ndarray]) -> None:
    """CONN's Z is sources × targets × subjects, and the targets may go on beyond the sources."""
    array = content.array
    if array.ndim < 2 or (array.ndim == 3 and array.shape[1] == array.shape[2] != array.shape[0]):
        return
    sources = variables["names"].ravel().tolist() if "names" in variables else content.columns
    targets = variables["names2"].ravel().tolist() if "names2" in variables else []
    if sources and len(sources) == len(array) and len(targets) == array.shape[1] and {*sources} <= {*targets}:
        places = {target: place for place, target in enumerate(targets)}
        array = array[:, [places[source] for source in sources]]
    content.array = array[:, : len(array)]
    content.columns = [str(source) for source in sources] if sources else None


def _facts(variables: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Every list beside the data, as text."""
    lists = {name: array.ravel() for name, array in variables.items() if array.size in (1, *array.shape)}
    lists = {name: array for name, array in lists.items() if array.size <= MOST_SUBJECTS}
    facts = {name: [str(item) for item in array.tolist()] for name, array in lists.items()}
    if "site_idx" in facts and "site" not in facts:  # The layout published with the Cortex model.
        site_names = {str(number): name for number, name in enumerate(facts.pop("site_names", []))}
        facts["site"] = [
            site_names.get(number.removesuffix(".0"), number) for number in facts.pop("site_idx")
        ]
    if "sex" in facts:
        is_abide = "y" in facts and lists["sex"].dtype.kind != "U"
        facts["sex"] = read_sexes(facts["sex"], is_abide).tolist()
    return {
        COHORT_LABELS if name == "y" else re.sub(f"^{RENAMED}", KEPT_APART, name): cells
        for name, cells in facts.items()
    }
