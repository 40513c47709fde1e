"""Writes safetensors files a piece at a time.

The library's writer needs all arrays in memory twice, and orders the metadata differently each run.
"""

import json
import math
from typing import BinaryIO

import numpy as np

from vortex_rs._arrays import BFLOAT16, Array, Entry, as_bytes

DTYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Writer:
    def __init__(self, file: BinaryIO, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        self._file, self._places, end = file, {}, 0
        # With the widest dtypes first, every array is aligned.
        for name, (shape, dtype) in sorted(entries.items(), key=lambda e: -e[1].dtype.itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
            self._places[name] = start
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self._start = file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, values: Array) -> None:
        """Writes an array's next values, in C order."""
        self._file.seek(self._start + self._places[name])
        self._places[name] += self._file.write(as_bytes(values))
