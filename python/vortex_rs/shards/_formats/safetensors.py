"""The safetensors format, whose arrays are memory-mapped."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vortex_rs._core.arrays import Array, as_bytes
from vortex_rs._core.safetensors import read_header, write_header
from vortex_rs.atlas._distributed import public_name
from vortex_rs.shards._formats.base import CLEANED_BY, ArrayFile, Marks


class SafetensorsFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metadata, self.entries, self._offsets, others = read_header(path)
        self.unreadable = {name: f"has dtype {code}" for name, code in others.items()}

    def read(self, name: str, part: slice) -> Array:
        shape, dtype = self.entries[name]
        # Each piece has its own mapping, so that pages leave the resident set when it is done.
        return np.asarray(np.memmap(self.path, dtype, "r", self._offsets[name], shape))[part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        with self.path.open("rb") as source:
            self._copy_header(source, out, marks)
            shift = out.tell() - source.tell()
            while (left := self._offsets[name] - source.tell()) > 0:
                if not out.write(source.read(min(left, 1 << 24))):
                    raise ValueError("it was truncated while being read")
            source.seek(sum(out.write(as_bytes(piece)) for piece in pieces), os.SEEK_CUR)
            shutil.copyfileobj(source, out)
        if marks.exclude_name is not None:
            if marks.exclude_name in self.entries:
                out.seek(self._offsets[marks.exclude_name] + shift)
            out.write(as_bytes(self.exclude_of(marks)))

    def copy(self, out: BinaryIO, marks: Marks) -> None:
        with self.path.open("rb") as source:
            self._copy_header(source, out, marks._replace(exclude_name=None))
            shutil.copyfileobj(source, out)

    def _copy_header(self, source: BinaryIO, out: BinaryIO, marks: Marks) -> None:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        metadata = (header.get("__metadata__") or {}) | {CLEANED_BY: marks.fingerprint}
        # The input may record a local model by its absolute path, which no output may show.
        if "model" in metadata:
            metadata["model"] = public_name(metadata["model"])
        if marks.exclude_name is not None and marks.exclude_name not in self.entries:
            end, flags = os.fstat(source.fileno()).st_size - source.tell(), marks.exclude
            place = [end, end + flags.size]
            header[marks.exclude_name] = {
                "dtype": "BOOL",
                "shape": flags.shape,
                "data_offsets": place,
            }
        write_header(out, header | {"__metadata__": metadata})
