"""Finds a corpus's shards, and checks that they belong together before any work starts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from vortex_rs._arrays import Entry
from vortex_rs._files import StrPath
from vortex_rs._warn import warn
from vortex_rs.shards import _contents
from vortex_rs.shards._errors import ShardError, blaming, reading
from vortex_rs.shards._formats import FORMATS, SUFFIXES, arrow, open_file
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._harvest.output import LAYER_FOLDER, UNFINISHED
from vortex_rs.shards._layout import Layout, is_plain, readings
from vortex_rs.shards._paths import Paths, as_paths, in_folder, in_order
from vortex_rs.shards._shard import Outside, Shard

_RESUME = "an unfinished harvest. Run the same harvest command again to finish it"


@dataclass
class Corpus:
    shards: list[Shard] = field(default_factory=list)
    # Files with no rows, whose width and arrays may be unknown.
    empty: list[Shard] = field(default_factory=list)
    # Each remark on the files, and the first file that it is true of.
    remarks: dict[str, Path] = field(default_factory=dict)

    def warn(self) -> None:
        for remark, path in self.remarks.items():
            warn(f"{path}: {remark}")

    def remark(self, path: Path, *remarks: str) -> None:
        for remark in remarks:
            self.remarks.setdefault(remark, path)

    def with_rows(self) -> list[Shard]:
        if not self.shards:
            raise ValueError(f"inputs has no rows: {self.empty[0].path} is empty")
        return self.shards

    def refuse_inputs(self, outputs: Iterable[Path]) -> None:
        """Raises if writing any of the `outputs` would replace a file that is being read."""

        def identity(path: Path) -> tuple[int, int]:
            status = path.stat()
            return status.st_dev, status.st_ino

        shards = self.shards + self.empty
        inputs = {identity(path) for s in shards for path in (s.path, s.holder("token_ids"))}
        for out in outputs:
            if out.exists() and identity(out) in inputs:
                raise ShardError(f"{out} is an input, and inputs are never overwritten")


def find(inputs: Paths, key: str | None = None, token_ids: StrPath | None = None) -> Corpus:
    ids = None if token_ids is None else as_paths("token_ids", token_ids)[0]
    corpus = Corpus()
    for file in _files(as_paths("inputs", inputs), ids):
        with blaming(file.path):
            _add(corpus, file, key, ids is not None)
    if not corpus.shards and not corpus.empty:
        raise ValueError("inputs has no activation files")
    if ids is not None:
        _add_outside(corpus, ids)
    for shard in corpus.shards:
        check_width(shard, corpus.shards[0].layout.dims, str(corpus.shards[0].path))
    for folder in dict.fromkeys(shard.path.parent for shard in corpus.shards):
        if (folder / UNFINISHED).exists():
            corpus.remark(folder, f"{folder.name} is {_RESUME}")
    return corpus


def check_width(shard: Shard, dims: int, source: str) -> None:
    if (width := shard.layout.dims) != dims:
        raise ShardError(f"{shard.path} has a width of {width} dims, but {source} has {dims}")


def _files(inputs: list[Path], ids: Path | None) -> Iterator[ArrayFile]:
    seen: set[Path] = set()
    for given in inputs:
        before = len(seen)
        with reading(given):
            paths = arrow.dataset_files(given) if given.is_dir() else [given]
        for path in in_folder(given, FORMATS) if paths is None else paths:
            if ids is not None and path.resolve() == ids.resolve():
                continue
            if path.resolve() in seen:
                raise ShardError(f"{path} is given twice")
            with reading(path):
                file = open_file(path)
            # Data frames of labels are often kept beside activations.
            is_labels = (
                paths is None and path.suffix == ".feather" and not _contents.candidates(file)
            )
            if not file.is_atlas and not is_labels:
                seen.add(path.resolve())
                yield file
        if given.is_dir() and len(seen) == before:
            raise ShardError(
                f"{given} has no activation files ({SUFFIXES}) directly in it{_way_out(given)}"
            )


def _way_out(folder: Path) -> str:
    if layers := [p.name for p in in_order(folder.iterdir()) if LAYER_FOLDER.fullmatch(p.name)]:
        return f". Give the folder of one layer: {', '.join(layers)}"
    return f". It is {_RESUME}" if (folder / UNFINISHED).exists() else ""


def _add(corpus: Corpus, file: ArrayFile, key: str | None, has_outside_ids: bool) -> None:
    key = "" if file.is_empty else _contents.activations(file, key)
    entry = file.entries[key] if key else Entry((0, 0), np.dtype(float))
    starts = file.starts.get(key)
    if not math.prod(entry.shape):
        corpus.empty.append(Shard(file.path, key, entry, Layout(entry.shape, (0,)), file.metadata))
        return
    names: dict[str, str] = {}
    if has_outside_ids and not is_plain(entry.shape, starts):
        # The ids will decide.
        layout = readings(entry.shape, starts)[0]
    else:
        layout = _contents.layout_of(file, key)
        names, remarks = _contents.row_arrays(file, key, layout)
        corpus.remark(
            file.path, *(r for r in remarks if not (has_outside_ids and "token_ids" in r))
        )
    corpus.shards.append(Shard(file.path, key, entry, layout, file.metadata, names))


def _add_outside(corpus: Corpus, path: Path) -> None:
    """The file holds the ids of every shard, one shard after another."""
    with reading(path):
        file = open_file(path)
    integers = [name for name, e in file.entries.items() if e.dtype.kind in "iu" and e.shape]
    named = [name for name in _contents.names_of("token_ids", file, "") if name in integers]
    if len(chosen := named[:1] or integers) != 1:
        raise ShardError(f"{path} should have one integer array, or one named token_ids")
    shape = file.entries[chosen[0]].shape
    with blaming(path):
        layout = Layout(shape, shape, starts=file.starts.get(chosen[0]))
        names, remarks = _contents.row_arrays(file, chosen[0], layout, strict=False)
    corpus.remark(path, *(remark for remark in remarks if "token_ids" not in remark))
    start, shards = 0, _laid_out(corpus, path, shape)
    for index, shard in enumerate(shards):
        rows = shard.layout.rows
        if len(shape) > 1 and len(rows) == 2 and shape[-1] != rows[1]:
            raise ShardError(f"{path} has shape {shape}, but {shard.path} has length {rows[1]}")
        for argument in names.keys() & shard.names.keys() - {"token_ids"}:
            corpus.remark(path, f"{names[argument]} is not used for shards that have their own")
        own = {argument: name for argument, name in shard.names.items() if argument != "token_ids"}
        given = {argument: name for argument, name in names.items() if argument not in own}
        outside = Outside(path, given | {"token_ids": chosen[0]}, start, math.prod(shape[1:]))
        corpus.shards[index] = replace(shard, names=own, outside=outside)
        start += shard.layout.n_rows


def _laid_out(corpus: Corpus, path: Path, ids: tuple[int, ...]) -> list[Shard]:
    """Gives shards with a head axis the layout in which the corpus has a row for each id."""
    shards = corpus.shards
    is_open = [not is_plain(shard.entry.shape, shard.layout.starts) for shard in shards]
    options = [
        [
            readings(shard.entry.shape, shard.layout.starts)[choice] if undecided else shard.layout
            for shard, undecided in zip(shards, is_open, strict=True)
        ]
        for choice in (0, -1)
    ]
    counts = [sum(layout.n_rows for layout in layouts) for layouts in options]
    if math.prod(ids) not in counts:
        raise ShardError(f"{path} has {math.prod(ids):,} token ids, for {counts[0]:,} rows")
    for index, layout in enumerate(options[counts.index(math.prod(ids))]):
        if is_open[index]:
            shard = shards[index]
            with blaming(shard.path):
                names, remarks = _contents.row_arrays(shard.open(), shard.key, layout)
            corpus.remark(shard.path, *remarks)
            shards[index] = replace(shard, layout=layout, names=names)
    return shards
