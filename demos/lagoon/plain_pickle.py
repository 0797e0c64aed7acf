"""Read a .npy file that may hold a pickle, building nothing but numeric arrays and containers.

`np.load(allow_pickle=True)` runs whatever the file says. Here the few numpy names that a pickle may
use stand for an inert record, and arrays are made from those records' bytes afterwards.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

NUMPY_NAMES = ("_reconstruct", "ndarray", "dtype", "scalar")


class Record:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.split(".")[0] != "numpy" or name not in NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return type(name, (Record,), {})


def convert_records(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert_records(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_records(item) for item in value]
    if not isinstance(value, Record):
        return value
    if type(value).__name__ == "scalar":
        shape, (dtype, fortran, content) = (), (value.arguments[0], False, value.arguments[1])
    else:
        _, shape, dtype, fortran, content = value.state
    if isinstance(content, list):  # an array of objects, which is how np.save wraps a dict
        return convert_records(content if shape else content[0])
    code, byte_order, item_size = dtype.arguments[0], dtype.state[1], dtype.state[5]
    code = f"U{item_size // 4}" if code.startswith("U") else code
    # frombuffer refuses to make objects of bytes.
    return np.frombuffer(content, byte_order + code).reshape(shape, order="F" if fortran else "C")


def load_npy(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                *_, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                *_, dtype = np.lib.format.read_array_header_2_0(file)
            return convert_records(Unpickler(file).load()) if dtype.hasobject else np.load(path)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path.name} is not a .npy of plain arrays: {error}") from None
