"""torch's .pt: a tensor, or a dict with tensors among its values. Only weights are loaded."""

import copy
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from vortex_rs import _arrays
from vortex_rs._arrays import Array, Entry
from vortex_rs._extras import needs
from vortex_rs.shards._formats.base import UNNAMED, ArrayFile, assemble


class TorchFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with needs("torch"):
            import torch

        if not zipfile.is_zipfile(path):
            raise ValueError("it is truncated, or in the format of torch before 1.6")
        try:
            self._content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            # torch's own message runs to many lines, and suggests running the file's code.
            reason = "it is damaged, or holds objects other than tensors and plain data"
            raise ValueError(reason) from error
        items = self._content if isinstance(self._content, dict) else {UNNAMED: self._content}
        self._keys = {str(key): key for key in items}
        self._tensors = {str(key): x for key, x in items.items() if torch.is_tensor(x)}
        for name, tensor in self._tensors.items():
            try:
                self.entries[name] = Entry(
                    tuple(tensor.shape), _arrays.to_numpy(name, tensor).dtype
                )
            except TypeError:
                continue  # NumPy has no such tensor, so it is only carried over.

    def read(self, name: str, part: slice) -> Array:
        return _arrays.to_numpy(name, self._tensors[name])[part]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array]) -> None:
        import torch

        content = cleaned = _arrays.to_tensor(assemble(self.entries[name], pieces))
        if isinstance(self._content, dict):
            content = copy.copy(self._content)
            content[self._keys[name]] = cleaned
        try:
            torch.save(content, out)
        except RuntimeError as error:
            # After a failed write, torch fails again in closing the archive, and hides the cause.
            raise error.__context__ or error from None
