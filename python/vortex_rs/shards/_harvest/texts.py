"""Streams the records of a text corpus: each text file, line of JSON, or row of a table."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from vortex_rs._extras import needs
from vortex_rs._warn import warn
from vortex_rs.shards._errors import ShardError, reading
from vortex_rs.shards._formats import arrow
from vortex_rs.shards._paths import in_folder

DEFAULT_COLUMN = "text"
# The characters that are read and tokenised at a time.
BLOCK = 1 << 16
_JSON_LINES, _TABLES = (".jsonl", ".ndjson"), (".parquet", ".arrow", ".feather")
# A folder gives the files of the first of these groups that it has. A .json file comes last, since
# one often describes the others.
_GROUPS = ((".txt",), (*_JSON_LINES, *_TABLES), (".json",))
# How many records may lack the column before it counts as wrong, and the rows read at a time.
_PATIENCE, _ROWS = 1000, 64
# Bytes that are not UTF-8 are read as these surrogates, so that the fault can be given a line.
_SURROGATE = re.compile("[\ud800-\udfff]")

# The text of one record, in blocks.
Record = Iterator[str]


def _zstandard(file: BinaryIO) -> Any:
    with needs("arrow"):
        import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_COMPRESSED: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


def _kind(path: Path) -> str:
    """The suffix, before any for compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _has_columns(path: Path) -> bool:
    return _kind(path) in (*_JSON_LINES, *_TABLES, ".json")


def find(given: list[Path], column: str) -> list[Path]:
    files = [file for path in given for file in (_in_folder(path) if path.is_dir() else [path])]
    if column != DEFAULT_COLUMN and not any(map(_has_columns, files)):
        raise ValueError(
            f"column is {column!r}, but {files[0]} is read as plain text, which has no columns. "
            "JSON Lines need the suffix .jsonl"
        )
    return files


def _in_folder(folder: Path) -> list[Path]:
    with reading(folder):
        splits = arrow.splits(folder)
        listed = arrow.dataset_files(splits[0] if len(splits) == 1 else folder)
    if listed is not None:
        return listed
    known = [path for path in in_folder(folder) if any(_kind(path) in g for g in _GROUPS)]
    for group in _GROUPS:
        if files := [path for path in known if _kind(path) in group]:
            if others := [path for path in known if _kind(path) not in group]:
                warn(
                    f"{folder} gives only its {_kind(files[0])} files, and not {others[0].name}"
                    f"{' and others' * (len(others) > 1)}. Name files to choose them"
                )
            return files
    suffixes = ", ".join(itertools.chain(*_GROUPS))
    raise ShardError(f"there is no text in {folder}: no file directly in it ends in {suffixes}")


class Texts:
    """One pass over some files. Each record has to be read to its end before the next."""

    def __init__(self, files: list[Path], column: str) -> None:
        self._files, self._column = files, column
        # A pipe has no size.
        self._size = sum(p.stat().st_size for p in files) if all(map(Path.is_file, files)) else 0
        self._finished = 0
        self._place: Callable[[], float] = float
        self._n_empty, self._first_empty = 0, ""

    @property
    def share_read(self) -> float | None:
        return (self._finished + self._place()) / self._size if self._size else None

    @property
    def remark(self) -> str | None:
        """On the records so far that had no text."""
        if not self._n_empty:
            return None
        return (
            f"records with nothing in {self._column!r} were left out: {self._n_empty:,}, "
            f"the first at {self._first_empty}"
        )

    def __iter__(self) -> Iterator[Record]:
        for path in self._files:
            with path.open("rb") as file, reading(path):
                self._place = lambda file=file: 0 if file.closed else file.tell()  # type: ignore[misc]
                if _kind(path) in _TABLES:
                    yield from self._texts(path, "row", self._rows(path))
                elif _has_columns(path):
                    yield from self._texts(path, "line", self._lines(path, _decoded(path, file)))
                else:
                    yield _blocks(path, _decoded(path, file))
            self._finished, self._place = self._finished + path.stat().st_size, float

    def _texts(self, path: Path, unit: str, values: Iterable[tuple[int, Any]]) -> Iterator[Record]:
        for number, text in values:
            if text is None or text == "":
                self._n_empty += 1
                self._first_empty = self._first_empty or f"{unit} {number} of {path}"
            elif not isinstance(text, str):
                raise ShardError(
                    f"{path}: {self._column!r} has type {type(text).__name__} in {unit} {number}; "
                    "expected a string. See --column"
                )
            elif _SURROGATE.search(text):
                raise ShardError(f"{path}: {unit} {number} has half of a Unicode surrogate pair")
            else:
                yield (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))

    def _lines(self, path: Path, file: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
        keys: dict[str, Any] = {}
        # Files that were joined have a byte-order mark in the middle.
        lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1))
        for count, (number, line) in enumerate(each for each in lines if each[1].strip()):
            record = _parsed(path, number, line)
            if self._column not in keys:
                keys |= dict.fromkeys(record)
                if count > _PATIENCE:
                    self._require_column(path, keys)
            yield number, record.get(self._column)
        if keys:
            self._require_column(path, keys)

    def _rows(self, path: Path) -> Iterator[tuple[int, Any]]:
        with needs("arrow"):
            import pyarrow.parquet

        size, done = path.stat().st_size, 0
        # Not mapped, so that what has been read leaves the resident set.
        with pyarrow.OSFile(str(path)) as file:
            if _kind(path) == ".parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                schema, rows = table.schema_arrow, max(table.metadata.num_rows, 1)
                batches = table.iter_batches(_ROWS, columns=[self._column], use_threads=False)
                self._place = lambda: size * done / rows
            else:
                schema, batches, _ = arrow.open_batches(file)
                self._place = lambda: 0 if file.closed else file.tell()
            self._require_column(path, schema.names)
            for batch in batches:
                for start in range(0, len(batch), _ROWS):
                    for text in batch[self._column].slice(start, _ROWS).to_pylist():
                        done += 1
                        yield done - 1, text

    def _require_column(self, path: Path, names: Iterable[str]) -> None:
        if self._column not in names:
            listed = ", ".join(map(repr, itertools.islice(names, 50)))
            raise ShardError(
                f"{path} has no column {self._column!r}; choose among {listed} with --column"
            )


def check_starts(files: list[Path], column: str) -> None:
    """Finds a file of the wrong kind before the model has run for hours."""
    for path in filter(Path.is_file, files):
        start = next(itertools.chain.from_iterable(Texts([path], column)), "")
        if not _has_columns(path) and (_kind(path) in (".csv", ".tsv") or start[:2] == '{"'):
            warn(
                f"{path} is read as plain text, with all its markup. For one column of it, save it "
                "as .jsonl or .parquet"
            )


def _decoded(path: Path, file: BinaryIO) -> io.TextIOWrapper:
    expand = _COMPRESSED.get(path.suffix.lower())
    return io.TextIOWrapper(expand(file) if expand else file, "utf-8-sig", "surrogateescape")


def _blocks(path: Path, file: io.TextIOWrapper) -> Record:
    line = 1
    with reading(path):
        while block := file.read(BLOCK):
            _check_encoding(path, line, block)
            line += block.count("\n")
            yield block


def _check_encoding(path: Path, first_line: int, text: str) -> None:
    if bad := _SURROGATE.search(text):
        line, byte = first_line + text.count("\n", 0, bad.start()), ord(bad[0]) & 0xFF
        is_utf16 = text.startswith(("\udcff\udcfe", "\udcfe\udcff"))
        cause = "it is UTF-16 or UTF-32" if is_utf16 else f"line {line} has the byte {byte:#x}"
        raise ShardError(f"{path} is not UTF-8 text: {cause}. Save it as UTF-8")
    if "\0" in text:
        raise ShardError(f"{path} has NUL bytes, so it is not UTF-8 text. It may be UTF-16")


def _parsed(path: Path, number: int, line: str) -> dict[str, Any]:
    _check_encoding(path, number, line)
    try:
        record = json.loads(line, strict=False)
        if isinstance(record, dict):
            return record
        fault = f"is a JSON {'array' if isinstance(record, list) else 'value'}"
    except json.JSONDecodeError as error:
        fault = f"is not JSON ({error.msg}: character {error.pos + 1})"
    raise ShardError(f"{path}: line {number} {fault}; expected one JSON object on each line")
