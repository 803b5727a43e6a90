"""MATLAB files for tests: a lab's struct of rates, in version 7 or 7.3."""

import h5py
import numpy as np
from scipy.io import savemat


def lab_struct(day):
    """`day` as a lab keeps it: rates in Hz, padded names, and times in single precision."""
    return {
        "spikeratedata": (day.spikes / day.bin_size_s).astype(np.float32),
        "spikeguide": np.array([f"ee{unit:02}u0" for unit in range(day.spikes.shape[1])]),
        "emgdatabin": day.emg,
        "emgguide": np.array([name.ljust(12) for name in day.muscles]),
        "timeframe": (np.arange(len(day)) * day.bin_size_s).astype(np.float32),
    }


def save_matlab(path, variables, version="7"):
    """A dict is a struct, and a list a cell array."""
    if version == "7":
        savemat(path, _with_cells(variables), do_compression=True, oned_as="column")
        return path
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _store(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(116) + bytes(8) + b"\x00\x02IM")
    return path


def _with_cells(value):
    if isinstance(value, dict):
        return {name: _with_cells(item) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    cells = np.empty(len(value), object)
    for number, item in enumerate(value):
        cells[number] = _with_cells(item)
    return cells


def _store(group, name, value):
    """Version 7.3 is HDF5 with the axes reversed, text as UTF-16, and cells as references."""
    if isinstance(value, dict):
        stored, kind = group.create_group(name), "struct"
        for key, item in value.items():
            _store(stored, key, item)
    elif isinstance(value, list):
        heap = group.file.require_group("#refs#")
        references = [_store(heap, f"cell{len(heap)}", item).ref for item in value]
        stored, kind = group.create_dataset(name, data=[references], dtype=h5py.ref_dtype), "cell"
    elif (array := np.atleast_1d(value)).dtype.kind == "U":
        codes = [[ord(letter) for letter in text.ljust(max(map(len, array)))] for text in array]
        stored, kind = group.create_dataset(name, data=np.array(codes, np.uint16).T), "char"
    elif not array.size:
        stored, kind = group.create_dataset(name, data=np.zeros(2, np.uint64)), "double"
        stored.attrs["MATLAB_empty"] = 1
    else:
        stored = group.create_dataset(name, data=array.reshape(len(array), -1).T)
        kind = {"float32": "single", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    stored.attrs["MATLAB_class"] = np.bytes_(kind)
    return stored
