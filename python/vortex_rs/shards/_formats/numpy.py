"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import math
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from vortex_rs._core.arrays import BFLOAT16, Array, Entry, as_bytes
from vortex_rs.shards._formats.base import UNNAMED, ArrayFile, Marks, zip_comment, zip_metadata

# NumPy has no code for bfloat16, and saves it as two opaque bytes.
_OPAQUE = np.dtype("V2")


def _typed(array: Array) -> Array:
    return array.view(BFLOAT16) if array.dtype == _OPAQUE else array


def _write(out: IO[bytes], entry: Entry, pieces: Iterator[Array]) -> None:
    header = {"descr": entry.dtype.str, "fortran_order": False, "shape": entry.shape}
    npy.write_array_header_1_0(out, header)
    for piece in pieces:
        out.write(as_bytes(piece))


class NpyFile(ArrayFile):
    has_names = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        array = self._map()
        self.entries[UNNAMED] = Entry(array.shape, array.dtype)

    def _map(self) -> Array:
        return _typed(np.asarray(npy.open_memmap(self.path, "r")))

    def read(self, name: str, part: slice) -> Array:
        return self._map()[part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        _write(out, self.entries[name], pieces)


class NpzFile(ArrayFile):
    """A member of the archive cannot be memory-mapped, so each is loaded whole when first read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._loaded: dict[str, Array] = {}
        with zipfile.ZipFile(path) as archive:
            self.metadata = zip_metadata(archive.comment)
            for member in archive.namelist():
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        first = npy.read_magic(file) == (1, 0)
                        read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                        shape, _, dtype = read(file)
                        held = archive.getinfo(member).file_size - file.tell()
                    if dtype.hasobject:
                        self.unreadable[member[:-4]] = "holds pickled objects: save padded arrays"
                    elif (declared := math.prod(shape) * dtype.itemsize) > held:
                        raise ValueError(f"{member} declares {declared:,} bytes, and has {held:,}")
                    else:
                        self.entries[member[:-4]] = Entry(shape, _typed(np.empty(0, dtype)).dtype)

    def read(self, name: str, part: slice) -> Array:
        if name not in self._loaded:
            with np.load(self.path) as archive:
                self._loaded[name] = _typed(archive[name])
        return self._loaded[name][part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        with zipfile.ZipFile(self.path) as source, zipfile.ZipFile(out, "w") as target:
            target.comment = zip_comment(marks.fingerprint)
            exclude = marks.exclude_name and zipfile.ZipInfo(f"{marks.exclude_name}.npy")
            for member in source.infolist():
                if exclude and member.filename == exclude.filename:
                    continue
                info = zipfile.ZipInfo(member.filename, member.date_time)
                info.compress_type = member.compress_type
                with target.open(info, "w", force_zip64=True) as file:
                    if member.filename == f"{name}.npy":
                        _write(file, self.entries[name], pieces)
                    else:
                        with source.open(member) as kept:
                            shutil.copyfileobj(kept, file)
            if exclude:
                exclude.compress_type = source.getinfo(f"{name}.npy").compress_type
                flags = self.exclude_of(marks)
                with target.open(exclude, "w", force_zip64=True) as file:
                    _write(file, Entry(flags.shape, flags.dtype), iter([flags]))
