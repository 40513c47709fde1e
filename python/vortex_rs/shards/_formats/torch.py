"""torch's .pt files: tensors and lists, alone or in dicts. They load with `weights_only=True`."""

import copy
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array, Entry
from vortex_rs._core.extras import needs
from vortex_rs.shards._formats.base import (
    UNNAMED,
    ArrayFile,
    Marks,
    assemble,
    zip_comment,
    zip_metadata,
)

_REMEDY = "save a dict of tensors, or of lists with a tensor for each sequence"


class TorchFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._content = _load(path)
        self.has_names = isinstance(self._content, dict)
        with zipfile.ZipFile(path) as archive:
            self.metadata = zip_metadata(archive.comment)
        # For each array: the keys that lead to it, and its values, or those of each sequence.
        self._keys: dict[str, tuple[Any, ...]] = {}
        self._values: dict[str, Array | list[Array]] = {}
        self._add((), self._content)

    def _add(self, keys: tuple[Any, ...], value: Any) -> None:
        name = "/".join(map(str, keys)) if keys else UNNAMED
        if isinstance(value, dict):
            for key, inner in value.items():
                self._add((*keys, key), inner)
        elif arrays.is_tensor(value) or isinstance(value, list | tuple):
            try:
                self._describe(name, value)
            except TypeError as error:
                self.unreadable[name] = str(error).removeprefix(f"{name} ")
            self._keys[name] = keys
            if len(keys) > 1 or not arrays.is_tensor(value):
                self.nested.add(name)

    def _describe(self, name: str, value: Any) -> None:
        if arrays.is_tensor(value) or all(isinstance(item, int | float) for item in value):
            whole = self._values[name] = arrays.to_numpy(name, value)
            self.entries[name] = Entry(whole.shape, whole.dtype)
            return
        if not all(arrays.is_tensor(item) or isinstance(item, list | tuple) for item in value):
            raise TypeError(f"is a list of {type(value[-1]).__name__}: {_REMEDY}")
        items = [arrays.to_numpy(name, item) for item in value]
        # A model that is run on one sequence at a time gives batches of one.
        if all(item.ndim > 1 and len(item) == 1 for item in items):
            items = [item[0] for item in items]
        # An empty Python list has no dtype of its own.
        kinds = {(x.ndim, x.shape[1:], x.dtype) for x in items if x.size}
        if len(kinds) != 1:
            raise TypeError(f"is a list whose items differ in more than length: {_REMEDY}")
        [(_, inner, dtype)] = kinds
        if dtype.kind in "OSU":
            raise TypeError("is a list, and not of numbers")
        if len({item.shape for item in items}) == 1:
            self.entries[name] = Entry((len(items), *items[0].shape), dtype)
            self._values[name] = [item[None] for item in items]
        else:
            self.starts[name] = np.cumsum([0, *map(len, items)])
            self.entries[name] = Entry((int(self.starts[name][-1]), *inner), dtype)
            self._values[name] = [x if x.size else np.empty((0, *inner), dtype) for x in items]

    def read(self, name: str, part: slice) -> Array:
        if not isinstance(values := self._values[name], list):
            return values[part]
        items, within = self.covering(name, part)
        return np.concatenate(values[items])[within]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        import torch

        def as_stored(values: Array) -> Any:
            tensor = arrays.to_tensor(values)
            is_ragged = name in self.starts
            return tensor.split(np.diff(self.starts[name]).tolist()) if is_ragged else tensor

        cleaned = as_stored(assemble(self.entries[name], pieces))
        content = _replaced(self._content, self._keys[name], cleaned)
        if marks.exclude_name is not None:
            flags = as_stored(self.exclude_of(marks))
            if marks.exclude_name in self.entries:
                content = _replaced(content, self._keys[marks.exclude_name], flags)
            else:
                is_whole = arrays.is_tensor(flags)
                content[marks.exclude_name] = flags if is_whole else [own.clone() for own in flags]
        try:
            torch.save(content, out)
        except RuntimeError as error:
            # After a failed write, torch fails again in closing the archive, and hides the cause.
            raise error.__context__ or error from None
        # An archive ends with the length of its comment, which torch leaves empty.
        comment = zip_comment(marks.fingerprint)
        out.seek(-2, os.SEEK_END)
        out.write(len(comment).to_bytes(2, "little") + comment)


def _replaced(old: Any, keys: tuple[Any, ...], new: Any) -> Any:
    """`old` with the values of `new` at the place that `keys` lead to."""
    if keys:
        content = copy.copy(old)
        content[keys[0]] = _replaced(old[keys[0]], keys[1:], new)
        return content
    if arrays.is_tensor(old):
        return new.reshape(old.shape)
    return type(old)(
        # A view would be saved with all the sequences' storage wherever it went.
        own.reshape(item.shape).clone()
        if arrays.is_tensor(item)
        else own.reshape(np.shape(item)).tolist()
        for item, own in zip(old, new, strict=True)
    )


def _load(path: Path) -> Any:
    with needs("torch"):
        import torch

    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated, or in the format of torch before 1.6")
    if (protocol := _protocol(path)) > 3:
        raise ValueError(
            f"it was saved with pickle protocol {protocol}, which torch cannot load without "
            "running the file's code. Save it again without pickle_protocol"
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # torch's own message runs to many lines, and suggests running the file's code.
        names = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))[:3])
        raise ValueError(
            f"it holds objects other than tensors and plain data ({names}): {_REMEDY}"
            if names
            else "it is damaged, or holds objects other than tensors and plain data"
        ) from error


def _protocol(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith("/data.pkl"):
                with archive.open(member) as file:
                    return file.read(1)[0] if file.read(1) == pickle.PROTO else 0
    return 0
