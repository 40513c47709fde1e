"""Finds a corpus's shards, and checks that they belong together before any work starts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from vortex_rs._core.arrays import Entry
from vortex_rs._core.files import StrPath
from vortex_rs.shards import _contents
from vortex_rs.shards._errors import ShardError, error_context, reading
from vortex_rs.shards._formats import FORMATS, SUFFIXES, arrow, open_file
from vortex_rs.shards._formats.base import CLEANED_BY, ArrayFile
from vortex_rs.shards._harvest_folder import LAYER_FOLDER
from vortex_rs.shards._layout import Layout, is_unambiguous, possible_layouts
from vortex_rs.shards._paths import Paths, as_paths, natural_sorted, visible_files
from vortex_rs.shards._roles import IGNORE, Roles, check_roles, split_name, stated_role
from vortex_rs.shards._row_arrays import row_arrays
from vortex_rs.shards._shard import Shard, Sidecar
from vortex_rs.shards._unfinished import refuse_unfinished


@dataclass
class Corpus:
    shards: list[Shard] = field(default_factory=list)
    # Files with no rows, whose width and arrays may be unknown.
    empty: list[Shard] = field(default_factory=list)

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
        inputs = {identity(path) for s in shards for path in (s.path, s.path_of("token_ids"))}
        for out in outputs:
            if out.exists() and identity(out) in inputs:
                raise ShardError(f"{out} is an input, and inputs are never overwritten")


def find_corpus(
    inputs: Paths,
    key: str | None = None,
    token_ids: StrPath | None = None,
    row_arrays: Roles | None = None,
) -> Corpus:
    """Reads the inputs' headers, and decides what each array is for.

    The arguments are those of `shards.fit`.
    """
    ids = None if token_ids is None else as_paths("token_ids", token_ids)[0]
    corpus, roles = Corpus(), check_roles(row_arrays)
    for file in _files(as_paths("inputs", inputs), ids):
        with error_context(file.path):
            _add_shard(corpus, file, key, roles, ids is not None)
    if not corpus.shards and not corpus.empty:
        raise ValueError("inputs has no activation files")
    if ids is not None:
        _add_sidecar(corpus, ids, roles)
    rows = 0
    for index, shard in enumerate(corpus.shards):
        check_width(shard, corpus.shards[0].layout.dims, str(corpus.shards[0].path))
        corpus.shards[index] = replace(shard, rows_before=rows)
        rows += shard.layout.n_rows
    _check_roles_are_used(corpus.shards, roles)
    return corpus


def _check_roles_are_used(shards: list[Shard], roles: Roles) -> None:
    """Refuses a role for an array that no file has, since the name is probably misspelt."""
    wanted = {name for name, role in roles.items() if role != IGNORE}
    paths = dict.fromkeys(path for s in shards for path in (s.path, s.path_of("token_ids")))
    for path in paths:
        if wanted:
            with reading(path):
                wanted -= {
                    n for full in open_file(path).entries for n in (full, split_name(full)[1])
                }
    if wanted and shards:
        raise ValueError(f"{min(wanted)} is given a role, but no input has an array of that name")


def check_width(shard: Shard, dims: int, source: str) -> None:
    if (width := shard.layout.dims) != dims:
        raise ShardError(f"{shard.path} has a width of {width} dims, but {source} has {dims}")


def _files(inputs: list[Path], ids: Path | None) -> Iterator[ArrayFile]:
    seen: set[Path] = set()
    for given in inputs:
        before = len(seen)
        if given.is_dir():
            refuse_unfinished(given)
        with reading(given):
            paths = arrow.dataset_files(given) if given.is_dir() else [given]
        for path in visible_files(given, FORMATS) if paths is None else paths:
            if ids is not None and path.resolve() == ids.resolve():
                continue
            if path.resolve() in seen:
                raise ShardError(f"{path} is given twice")
            with reading(path):
                file = open_file(path)
            # Data frames of labels are often kept beside activations.
            is_labels = (
                paths is None and path.suffix == ".feather" and not _contents.candidates(file, {})
            )
            if not file.is_atlas and not is_labels:
                seen.add(path.resolve())
                yield file
        if given.is_dir() and len(seen) == before:
            raise ShardError(
                f"{given} has no activation files ({SUFFIXES}) directly in it{_remedy(given)}"
            )


def _remedy(folder: Path) -> str:
    if layers := [
        p.name for p in natural_sorted(folder.iterdir()) if LAYER_FOLDER.fullmatch(p.name)
    ]:
        return f". Give the folder of one layer: {', '.join(layers)}"
    return ""


def _add_shard(
    corpus: Corpus, file: ArrayFile, key: str | None, roles: Roles, has_sidecar_ids: bool
) -> None:
    key = "" if file.is_empty else _contents.activations(file, key, roles)
    entry = file.entries[key] if key else Entry((0, 0), np.dtype(float))
    starts = file.starts.get(key)
    if not math.prod(entry.shape):
        corpus.empty.append(Shard(file.path, key, entry, Layout(entry.shape, (0,)), file.metadata))
        return
    names: dict[str, str] = {}
    if has_sidecar_ids and not is_unambiguous(entry.shape, starts):
        # This layout is provisional, until `_resolve_layouts` has seen the sidecar's token ids.
        layout = possible_layouts(entry.shape, starts)[0]
    else:
        layout = _contents.layout_of(file, key, roles)
        _refuse_square_heads(key, layout)
        names, layout = row_arrays(file, key, layout, roles, has_ids=has_sidecar_ids)
    ignored, exclude = _ignored(file, roles), _contents.exclude_name(file, key, roles)
    corpus.shards.append(
        Shard(file.path, key, entry, layout, file.metadata, names, ignored, exclude)
    )


def _ignored(file: ArrayFile, roles: Roles) -> tuple[str, ...]:
    return tuple(name for name in file.entries if stated_role(name, roles) == IGNORE)


def _refuse_square_heads(key: str, layout: Layout) -> None:
    if len(layout.stored) == 4 and len(layout.rows) == 2 and layout.stored[1] == layout.stored[2]:
        raise ValueError(
            f"{key} has shape {layout.stored}, with as many heads as steps, so either axis could "
            "be the heads. Reshape it to (sequences, length, dims)"
        )


def _add_sidecar(corpus: Corpus, path: Path, roles: Roles) -> None:
    """Attaches the file of token ids, which holds the ids of one shard after another."""
    with reading(path):
        file = open_file(path)
    integers = [name for name, e in file.entries.items() if e.dtype.kind in "iu" and e.shape]
    named = [name for name in _contents.token_id_arrays(file, "", roles) if name in integers]
    if len(chosen := named[:1] or integers) != 1:
        raise ShardError(f"{path} should have one integer array, or one named token_ids")
    shape = file.entries[chosen[0]].shape
    with error_context(path):
        layout = Layout(shape, shape, starts=file.starts.get(chosen[0]))
        names = row_arrays(file, chosen[0], layout, roles)[0] | {"token_ids": chosen[0]}
    ignored = _ignored(file, roles)
    start, shards = 0, _resolve_layouts(corpus, path, shape, roles)
    for index, shard in enumerate(shards):
        rows = shard.layout.rows
        if len(shape) > 1 and len(rows) == 2 and shape[-1] != rows[1]:
            raise ShardError(f"{path} has shape {shape}, but {shard.path} has length {rows[1]}")
        sidecar = Sidecar(path, names, start, shape)
        if shared := sorted(names.keys() & shard.names.keys()):
            _check_agreement(shard, sidecar, shared)
        if "exclude" in shared:
            others = {role: name for role, name in names.items() if role != "exclude"}
            sidecar = sidecar._replace(names=others)
        own = {role: name for role, name in shard.names.items() if role not in sidecar.names}
        corpus.shards[index] = replace(
            shard, names=own, ignored=shard.ignored + ignored, sidecar=sidecar
        )
        start += shard.layout.n_rows


def _check_agreement(shard: Shard, sidecar: Sidecar, shared: list[str]) -> None:
    """Raises unless the shard and the sidecar hold equal values for the roles that both fill.

    A cleaned shard may exclude more rows than the sidecar, since `apply` adds to them.
    """
    for role in shared:
        own = replace(shard, names={role: shard.names[role]})
        given = replace(
            shard, names={}, sidecar=sidecar._replace(names={role: sidecar.names[role]})
        )
        for a, b in zip(own.pieces(with_x=False), given.pieces(with_x=False), strict=True):
            if role == "exclude" and CLEANED_BY in shard.metadata:
                b.rows[role] = b.rows[role] | a.rows[role]
            if not all(np.array_equal(x.ravel(), b.rows[k].ravel()) for k, x in a.rows.items()):
                raise ShardError(
                    f"{sidecar.names[role]} in {sidecar.path} differs from {shard.names[role]} in "
                    f"{shard.path}. Keep only the one that is right"
                )


def _resolve_layouts(corpus: Corpus, path: Path, ids: tuple[int, ...], roles: Roles) -> list[Shard]:
    """Gives shards with a head axis the layout in which the corpus has one row for each id."""
    shards = corpus.shards
    is_ambiguous = [not is_unambiguous(shard.entry.shape, shard.layout.starts) for shard in shards]
    options = [
        [
            possible_layouts(shard.entry.shape, shard.layout.starts)[choice]
            if undecided
            else shard.layout
            for shard, undecided in zip(shards, is_ambiguous, strict=True)
        ]
        for choice in (0, -1)
    ]
    counts = [sum(layout.n_rows for layout in layouts) for layouts in options]
    if math.prod(ids) not in counts:
        raise ShardError(f"{path} has {math.prod(ids):,} token ids, for {counts[0]:,} rows")
    for index, layout in enumerate(options[counts.index(math.prod(ids))]):
        if is_ambiguous[index]:
            shard = shards[index]
            with error_context(shard.path):
                _refuse_square_heads(shard.key, layout)
                names, layout = row_arrays(shard.open(), shard.key, layout, roles, has_ids=True)
            shards[index] = replace(shard, layout=layout, names=names)
    return shards
