"""safetensors. The library checks the file; arrays are then mapped, as its NumPy reader copies."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import safe_open

from vortex_rs._arrays import Array, Entry, as_bytes
from vortex_rs._safetensors import DTYPES
from vortex_rs.shards._formats.base import ArrayFile


class SafetensorsFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            self.metadata = checked.metadata() or {}
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._starts = {}
            for name in checked.offset_keys():
                if (dtype := DTYPES.get(header[name]["dtype"])) is None:
                    self.unreadable[name] = f"has dtype {header[name]['dtype']}"
                    continue
                self.entries[name] = Entry(tuple(header[name]["shape"]), dtype)
                self._starts[name] = file.tell() + header[name]["data_offsets"][0]

    def read(self, name: str, part: slice) -> Array:
        shape, dtype = self.entries[name]
        # Each piece has its own mapping, so that pages leave the resident set when it is done.
        return np.asarray(np.memmap(self.path, dtype, "r", self._starts[name], shape))[part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array]) -> None:
        with self.path.open("rb") as source:
            while (left := self._starts[name] - source.tell()) > 0:
                if not out.write(source.read(min(left, 1 << 24))):
                    raise ValueError("it was truncated while being read")
            for piece in pieces:
                out.write(as_bytes(piece))
            source.seek(out.tell())
            shutil.copyfileobj(source, out)
