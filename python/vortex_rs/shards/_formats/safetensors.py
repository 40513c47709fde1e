"""safetensors. Its arrays are mapped."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vortex_rs._arrays import Array, as_bytes
from vortex_rs._safetensors import read_header
from vortex_rs.shards._formats.base import ArrayFile


class SafetensorsFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metadata, self.entries, self._offsets, others = read_header(path)
        self.unreadable = {name: f"has dtype {code}" for name, code in others.items()}

    def read(self, name: str, part: slice) -> Array:
        shape, dtype = self.entries[name]
        # Each piece has its own mapping, so that pages leave the resident set when it is done.
        return np.asarray(np.memmap(self.path, dtype, "r", self._offsets[name], shape))[part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array]) -> None:
        with self.path.open("rb") as source:
            while (left := self._offsets[name] - source.tell()) > 0:
                if not out.write(source.read(min(left, 1 << 24))):
                    raise ValueError("it was truncated while being read")
            for piece in pieces:
                out.write(as_bytes(piece))
            source.seek(out.tell())
            shutil.copyfileobj(source, out)
