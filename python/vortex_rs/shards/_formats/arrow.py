"""The Arrow streams in which Hugging Face datasets, and so SAELens, store a cache."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vortex_rs._arrays import Array, Entry
from vortex_rs._extras import needs
from vortex_rs.shards._formats.base import ArrayFile, assemble

# What makes a folder of streams a dataset. The second lists the streams.
INFO, STATE = "dataset_info.json", "state.json"
_MAGIC, _END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\x00\x00\x00\x00"


def splits(folder: Path) -> list[Path]:
    """The folders of a `DatasetDict`'s datasets. Any other folder has none."""
    if not (listing := folder / "dataset_dict.json").is_file():
        return []
    return [folder / name for name in json.loads(listing.read_bytes())["splits"]]


def dataset_files(folder: Path) -> list[Path] | None:
    """A dataset's own streams, without the caches that `datasets` leaves beside them."""
    if inner := splits(folder):
        raise ValueError(
            f"it is a DatasetDict. Give the folder of a split: {', '.join(map(str, inner))}"
        )
    if not ((folder / INFO).is_file() and (folder / STATE).is_file()):
        return None
    listed = json.loads((folder / STATE).read_bytes())["_data_files"]
    return [folder / each["filename"] for each in listed]


class Batches(NamedTuple):
    schema: Any
    batches: Iterator[Any]
    # Else it is the IPC file format, also called Feather.
    is_stream: bool


def open_batches(file: Any) -> Batches:
    import pyarrow

    if file.read(len(_MAGIC)) == _MAGIC:
        reader = pyarrow.ipc.open_file(file)
        return Batches(
            reader.schema, map(reader.get_batch, range(reader.num_record_batches)), False
        )
    # A stream that is cut between two batches reads without complaint.
    file.seek(max(file.size() - len(_END_OF_STREAM), 0))
    if file.read() != _END_OF_STREAM:
        raise ValueError("it is truncated, or is not an Arrow stream or file")
    file.seek(0)
    reader = pyarrow.ipc.open_stream(file)
    return Batches(reader.schema, iter(reader), True)


def _levels(array: Any) -> list[Any]:
    """A column without its extension type, then the values of each level of its lists."""
    levels = [getattr(array, "storage", array)]
    while hasattr(levels[-1], "value_lengths"):
        levels.append(levels[-1].flatten())
    return levels


class ArrowFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with needs("arrow"):
            import pyarrow

        content = pyarrow.memory_map(str(path)).read_buffer()
        # A stream that is cut between two batches reads without complaint.
        if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
            raise ValueError("it is truncated, or is not an Arrow stream")
        self._table = pyarrow.ipc.open_stream(content).read_all()
        for name, column in zip(self._table.column_names, self._table.columns, strict=True):
            levels = _levels(column.slice(0, 1).combine_chunks())
            leaf = levels[-1].type
            types = pyarrow.types
            if types.is_floating(leaf) or types.is_integer(leaf) or types.is_boolean(leaf):
                inner = (len(b) // max(len(a), 1) for a, b in itertools.pairwise(levels))
                dtype = levels[-1].slice(0, 0).to_numpy(zero_copy_only=False).dtype
                self.entries[name] = Entry((len(column), *inner), dtype)

    def read(self, name: str, part: slice) -> Array:
        shape, parts = self.entries[name].shape[1:], []
        for chunk in self._table[name][part].chunks:
            *lists, values = _levels(chunk)
            sizes = zip(lists, shape, strict=True)
            if values.null_count or any(
                (np.asarray(a.value_lengths()) != b).any() for a, b in sizes
            ):
                raise ValueError(f"{name} has missing values, or lists of unequal length")
            parts.append(values.to_numpy(zero_copy_only=False).reshape(len(chunk), *shape))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array]) -> None:
        import pyarrow

        schema, (shape, dtype), done = self._table.schema, self.entries[name], 0
        field = schema.field(name)
        with pyarrow.ipc.new_stream(out, schema) as writer:
            for piece in pieces:
                if piece.size < math.prod(shape[1:]):
                    piece = assemble(
                        Entry((1, *shape[1:]), dtype), itertools.chain([piece], pieces)
                    )
                column = pyarrow.array(piece.reshape(-1))
                for size in piece.shape[:0:-1]:
                    column = pyarrow.FixedSizeListArray.from_arrays(column, size)
                column = column.cast(getattr(field.type, "storage_type", field.type))
                rows = self._table.slice(done, len(piece))
                index = schema.get_field_index(name)
                writer.write_table(rows.set_column(index, field, column.cast(field.type)))
                done += len(piece)
