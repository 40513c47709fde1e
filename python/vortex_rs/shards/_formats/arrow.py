"""Arrow files and streams. Hugging Face datasets, and so SAELens caches, are stored as streams."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vortex_rs._core.arrays import Array, Entry
from vortex_rs._core.extras import needs
from vortex_rs.shards._formats.base import CLEANED_BY, ArrayFile, Marks, assemble

# The two files that make a folder of streams a dataset. `STATE` lists the streams.
INFO, STATE = "dataset_info.json", "state.json"
_MAGIC = b"ARROW1"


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


def with_flags_feature(info: bytes, name: str, has_lists: bool) -> bytes:
    """A dataset's `INFO`, with a column of flags. `datasets` refuses a column that it omits."""
    described = json.loads(info)
    if not (features := described.get("features")) or name in features:
        return info
    flag = {"dtype": "bool", "_type": "Value"}
    features[name] = {"feature": flag, "_type": "Sequence"} if has_lists else flag
    return json.dumps(described, indent=2).encode()


class Batches(NamedTuple):
    schema: Any
    batches: Iterator[Any]
    # False for the IPC file format, also called Feather.
    is_stream: bool


def open_batches(file: Any) -> Batches:
    import pyarrow

    if file.read(len(_MAGIC)) == _MAGIC:
        reader = pyarrow.ipc.open_file(file)
        return Batches(
            reader.schema, map(reader.get_batch, range(reader.num_record_batches)), False
        )
    file.seek(0)
    try:
        reader = pyarrow.ipc.open_stream(file)
    except (pyarrow.ArrowInvalid, OSError) as error:
        raise ValueError(f"it is truncated, or is not an Arrow stream or file: {error}") from error
    return Batches(reader.schema, _whole_stream(reader, file), True)


def _whole_stream(reader: Any, file: Any) -> Iterator[Any]:
    """Yields a stream's batches, and raises if bytes are left over.

    Arrow stops silently at an end marker or at zeros, so a damaged stream would lose its other
    rows.
    """
    yield from reader
    if left := file.size() - file.tell():
        raise ValueError(f"it is damaged: {left:,} bytes follow the end of its stream")


def _is_list(kind: Any) -> bool:
    """Whether an Arrow type is any kind of list. Maps and dictionaries are not."""
    return hasattr(kind, "value_field") and not hasattr(kind, "key_type")


def _levels(array: Any) -> list[Any]:
    """A column, then the values of each level of its lists, all without extension types."""
    levels = [getattr(array, "storage", array)]
    while _is_list(levels[-1].type):
        values = levels[-1].flatten()
        levels.append(getattr(values, "storage", values))
    return levels


def _lengths(lists: Any) -> Array:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)


def _with_values(old: Any, values: Array) -> Any:
    """An Arrow array with the type and the list lengths of `old`, that holds `values`."""
    import pyarrow

    if hasattr(old, "storage"):
        return pyarrow.ExtensionArray.from_storage(old.type, _with_values(old.storage, values))
    if not _is_list(old.type):
        return pyarrow.array(values)
    inner, lengths = _with_values(old.flatten(), values), _lengths(old)
    if hasattr(old.type, "list_size"):
        return type(old).from_arrays(inner, type=old.type)
    starts = np.r_[0, lengths.cumsum()]
    bounds = (starts[:-1], lengths) if hasattr(old, "sizes") else (starts,)
    return type(old).from_arrays(*bounds, inner, type=old.type)


class ArrowFile(ArrayFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with needs("arrow"):
            import pyarrow

        schema, batches, self._is_stream = open_batches(pyarrow.memory_map(str(path)))
        self._table = pyarrow.Table.from_batches(batches, schema)
        self.is_empty = not len(self._table)
        if fingerprint := (schema.metadata or {}).get(CLEANED_BY.encode()):
            self.metadata = {CLEANED_BY: fingerprint.decode()}
        # For each column: the length of its lists at each level.
        self._sizes: dict[str, list[int]] = {}
        for name, column in zip(schema.names, self._table.columns, strict=True):
            try:
                if schema.names.count(name) > 1:
                    raise TypeError("is the name of several columns")
                self._describe(name, column)
            except TypeError as error:
                self.unreadable[name] = str(error)
                for field in column.type if pyarrow.types.is_struct(column.type) else ():
                    self.unreadable[f"{name}/{field.name}"] = "is in a struct: flatten the table"

    def _describe(self, name: str, column: Any) -> None:
        import pyarrow

        # For each level of lists: the shape of its tensors, if that is what they are.
        kind, tensors = column.type, []
        while _is_list(stored := getattr(kind, "storage_type", kind)):
            is_tensor = isinstance(kind, pyarrow.FixedShapeTensorType)
            if is_tensor and kind.permutation and kind.permutation != sorted(kind.permutation):
                raise TypeError("has tensors with permuted axes: save them in C order")
            tensors.append(kind.shape if is_tensor else None)
            kind = stored.value_type
        types = pyarrow.types
        if not (types.is_floating(stored) or types.is_integer(stored) or types.is_boolean(stored)):
            raise TypeError(f"has type {column.type}, which is not numbers")
        if column.null_count:
            raise TypeError("has missing values")
        chunks = [_levels(chunk) for chunk in column.chunks]
        sample = next((levels for levels in chunks if len(levels[-1])), None)
        sizes = [len(b) // len(a) for a, b in itertools.pairwise(sample or [])] or [0] * len(
            tensors
        )
        axes = [[len(column)], *(shape or [n] for shape, n in zip(tensors, sizes, strict=True))]
        if sample and tensors:
            lengths = np.concatenate([_lengths(levels[0]) for levels in chunks])
            if (lengths != lengths[0]).any():
                self.starts[name] = np.r_[0, lengths.cumsum()]
                axes[:2] = [[int(lengths.sum())]]
        dtype = pyarrow.array([], stored).to_numpy(zero_copy_only=False).dtype
        self.entries[name], self._sizes[name] = Entry(tuple(itertools.chain(*axes)), dtype), sizes

    def read(self, name: str, part: slice) -> Array:
        rows, within = self.covering(name, part)
        skipped, parts = int(name in self.starts), []
        for chunk in self._table[name][rows].chunks:
            *lists, values = _levels(chunk)
            sizes = list(zip(lists, self._sizes[name], strict=True))[skipped:]
            if values.null_count or any((_lengths(a) != size).any() for a, size in sizes):
                raise ValueError(f"{name} has missing values, or inner lists of unequal length")
            parts.append(values.to_numpy(zero_copy_only=False))
        flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return flat.reshape(-1, *self.entries[name].shape[1:])[within]

    def rewrite(self, out: BinaryIO, name: str, pieces: Iterator[Array], marks: Marks) -> None:
        schema, (shape, dtype), done = self._table.schema, self.entries[name], 0
        # How many values precede each row of the table.
        bounds = self.starts.get(name, np.arange(shape[0] + 1))
        starts, has_lists = (
            bounds * math.prod(shape[1:]),
            name in self.starts or marks.exclude.ndim > 1,
        )
        with self._writer(out, marks, has_lists) as writer:
            for piece in pieces:
                end = starts[starts.searchsorted(starts[done] + piece.size)]
                if piece.size < (size := end - starts[done]):
                    piece = assemble(Entry((size,), dtype), itertools.chain([piece], pieces))
                values, last = piece.reshape(-1), starts.searchsorted(end, "right") - 1
                for batch in self._table[done:last].to_batches():
                    own, values = np.split(values, [starts[done + len(batch)] - starts[done]])
                    column, index = _with_values(batch[name], own), schema.get_field_index(name)
                    batch = batch.set_column(index, schema.field(name), column)
                    if marks.exclude_name is not None:
                        own_bounds = bounds[done : done + len(batch) + 1]
                        batch = self._with_exclude(batch, marks, own_bounds, has_lists)
                    writer.write_batch(batch)
                    done += len(batch)

    def copy(self, out: BinaryIO, marks: Marks) -> None:
        if marks.exclude_name is None or not self.is_empty:
            return super().copy(out, marks)
        # The files of a dataset must all have the same columns.
        self._writer(out, marks, marks.exclude.ndim > 1).close()

    def _writer(self, out: BinaryIO, marks: Marks, has_lists: bool) -> Any:
        import pyarrow

        schema = self._table.schema
        if marks.exclude_name is not None and marks.exclude_name not in schema.names:
            kind = pyarrow.list_(pyarrow.bool_()) if has_lists else pyarrow.bool_()
            schema = schema.append(pyarrow.field(marks.exclude_name, kind))
        metadata = (schema.metadata or {}) | {CLEANED_BY.encode(): marks.fingerprint}
        start_file = pyarrow.ipc.new_stream if self._is_stream else pyarrow.ipc.new_file
        return start_file(out, schema.with_metadata(metadata))

    def _with_exclude(self, batch: Any, marks: Marks, bounds: Array, has_lists: bool) -> Any:
        """The batch with its flags. `bounds` cut the first axis of all flags into its rows."""
        import pyarrow

        name, flags = marks.exclude_name, marks.exclude[bounds[0] : bounds[-1]].reshape(-1)
        if name in self.entries:
            column = _with_values(batch[name], flags.astype(self.entries[name].dtype))
            return batch.set_column(batch.schema.get_field_index(name), batch.field(name), column)
        column = pyarrow.array(flags)
        if has_lists:
            offsets = (bounds - bounds[0]) * math.prod(marks.exclude.shape[1:])
            column = pyarrow.ListArray.from_arrays(offsets, column)
        return batch.append_column(name, column)
