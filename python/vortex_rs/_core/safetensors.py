"""Finds the arrays in a safetensors file, and writes such a file a piece at a time.

The safetensors library does not suit large files. Its reader copies every array, and panics if it
lacks the memory. Its writer needs all arrays in memory twice, and orders the metadata differently
in each run.
"""

import json
import math
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import safe_open

from vortex_rs._core.arrays import BFLOAT16, Array, Entry, as_bytes
from vortex_rs._core.files import StrPath

DTYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Header(NamedTuple):
    metadata: dict[str, str]
    entries: dict[str, Entry]
    # Where each entry starts in the file.
    offsets: dict[str, int]
    # The dtype's code, for each array that NumPy cannot hold.
    others: dict[str, str]


def read_header(path: StrPath) -> Header:
    """Reads a file's header, after the safetensors library has validated the file."""
    with safe_open(path, "numpy") as checked, open(path, "rb") as file:
        found = Header(checked.metadata() or {}, {}, {}, {})
        described = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in checked.offset_keys():
            if (code := described[name]["dtype"]) in DTYPES:
                found.entries[name] = Entry(tuple(described[name]["shape"]), DTYPES[code])
                found.offsets[name] = file.tell() + described[name]["data_offsets"][0]
            else:
                found.others[name] = code
    return found


def write_header(file: BinaryIO, header: dict[str, object]) -> int:
    """Writes a header, padded so that the arrays are aligned, and returns its size in bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return file.write(len(text).to_bytes(8, "little") + text)


class Writer:
    def __init__(self, file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        self._file, self._places, end = file, {}, 0
        # With the widest dtypes first, every array is aligned.
        for name, (shape, dtype) in sorted(entries.items(), key=lambda e: -e[1].dtype.itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
            self._places[name] = start
        self._start = write_header(file, header)

    def append(self, name: str, values: Array) -> None:
        """Writes an array's next values, in C order."""
        self._file.seek(self._start + self._places[name])
        self._places[name] += self._file.write(as_bytes(values))
