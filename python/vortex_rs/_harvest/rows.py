"""Streams the numbered rows of JSON Lines, CSV, Parquet and Arrow files, and of iterables."""

import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vortex_rs._core.extras import needs
from vortex_rs._harvest.decoding import check_encoding
from vortex_rs._harvest.records import Row, fields
from vortex_rs.shards._interface import ShardError, arrow

# If this many rows at the start of a file lack the column, the column's name is taken to be wrong.
_MAX_ROWS_WITHOUT_COLUMN = 1000
_ROWS_PER_READ = 64
# The characters that a cell may have. Without a limit, an unclosed quote would hold the whole file.
_LONGEST_CELL = 1 << 28

Rows = Iterator[tuple[int, Row]]


def json_rows(path: Path, lines: Iterable[str], columns: tuple[str, ...]) -> Rows:
    """Yields the objects of a JSON Lines file."""
    found = ((n, _json_object(path, n, line)) for n, line in _numbered(path, lines) if line.strip())
    return _with_column(path, "line", found, columns)


def python_rows(source: str, items: Iterable[Any], columns: tuple[str, ...]) -> Rows:
    """An item is a mapping, or the bare value of the column: a text, a chat or token ids."""
    wanted = fields(columns)

    def row(number: int, item: Any) -> Row:
        if isinstance(item, Mapping):
            return {name: _plain(x) if name in wanted else x for name, x in item.items()}
        kind = f"{source}: item {number} is a {type(item).__name__}"
        value = _plain(item)
        is_batch = isinstance(value, list) and value and isinstance(value[0], str)
        if is_batch or not isinstance(value, str | list | None):
            raise ShardError(
                f"{kind}{' of strings' if is_batch else ''}; expected one record: a text, a dict, "
                "a list of messages or a list of token ids"
            )
        if columns[0] != "text":
            raise ShardError(f"{kind}, which has no columns, but column is {columns[0]!r}")
        return {"text": value}

    return _with_column(source, "item", ((n, row(n, x)) for n, x in enumerate(items)), columns)


def _plain(value: Any) -> Any:
    """The value as JSON would hold it, with lists for tuples, arrays and tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        # As in `_without_nulls`, since a dataset's rows come from Arrow.
        return {name: _plain(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _plain(each) for each in value]
    return value


def _with_column(path: object, unit: str, rows: Rows, columns: tuple[str, ...]) -> Rows:
    """Checks rows whose fields may vary.

    A row may lack the column, unless it has content in a field that no row with the column has.
    That field probably holds the row's document, which would be lost.
    """
    # The fields of the rows that have the column, and the fields of the other rows.
    known_fields: set[str] = set()
    other_fields: dict[str, None] = {}
    # The first row in which each field has content, among rows that lack the column.
    strays: dict[str, int] = {}

    def check() -> None:
        if other_fields and not known_fields:
            _require_column(path, other_fields, columns)
        for name, number in strays.items():
            if name not in known_fields:
                raise ShardError(
                    f"{path}: {unit} {number} has no {columns[0]!r}, so its {name!r} would be "
                    f"lost. Rename that field, or add {json.dumps(columns[0])}: null to leave "
                    "the record out"
                )
        strays.clear()

    for count, (number, row) in enumerate(rows):
        if any(column in row for column in columns):
            known_fields.update(row if len(known_fields) < _MAX_ROWS_WITHOUT_COLUMN else ())
        else:
            other_fields.update(dict.fromkeys(() if known_fields else row))
            for name, value in row.items():
                if value and isinstance(value, str | list | dict):
                    strays.setdefault(name, number)
        if known_fields or count > _MAX_ROWS_WITHOUT_COLUMN:
            check()
        yield number, row
    check()


def _json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
        if isinstance(record, dict):
            return record
        fault = f"is a JSON {'array' if isinstance(record, list) else 'value'}"
    except json.JSONDecodeError as error:
        fault = f"is not JSON ({error.msg}: character {error.pos + 1})"
    raise ShardError(f"{path}: line {number} {fault}; expected one JSON object on each line")


def csv_rows(path: Path, lines: Iterable[str], columns: tuple[str, ...], delimiter: str) -> Rows:
    """The first row is the header. A row's number is that of its first line."""
    separator = "commas" if delimiter == "," else "tabs"
    rows = _cells(path, lines, delimiter)
    if (first := next(rows, None)) is None:
        return
    header = first[1]
    note = f". Line {first[0]} was read as the header, which needs {separator} between names"
    _require_column(path, header, columns, note)
    for number, cells in rows:
        if len(cells) != len(header):
            raise ShardError(
                f"{path}: the header has {len(header)} cells, but line {number} has {len(cells)}. "
                f"A cell with {separator} or line breaks in it needs double quotes around it"
            )
        yield number, dict(zip(header, cells, strict=True))


def _cells(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Leaves out rows in which every cell is blank."""
    checked = (line for _, line in _numbered(path, lines))
    reader = csv.reader(checked, delimiter=delimiter, strict=True)
    while True:
        # The limit belongs to the whole process, so it is raised only while a row is read.
        number, limit = reader.line_num + 1, csv.field_size_limit(_LONGEST_CELL)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ShardError(
                f"{path}: the row at line {number} has unbalanced quotes ({error}). A cell that "
                "starts with a double quote must end with one, and have those inside it doubled"
            ) from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield number, cells


def _numbered(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        check_encoding(path, number, line)
        # Files that were joined have a byte-order mark in the middle.
        yield number, line.lstrip("\ufeff")


def table_rows(
    path: Path, format: str, columns: tuple[str, ...], report: Callable[[float], None]
) -> Rows:
    """Calls `report` with about how many bytes of the Parquet or Arrow file have been read."""
    with needs("arrow"):
        import pyarrow.parquet

    if not path.is_file():
        raise ShardError(f"{path} is a pipe, but Parquet and Arrow can be read only from a file")
    # Not mapped, so that what has been read leaves the resident set.
    with pyarrow.OSFile(str(path)) as file:
        if format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema, row_bytes = table.schema_arrow, file.size() / max(table.metadata.num_rows, 1)
            wanted = sorted(fields(columns) & set(schema.names))
            batches = table.iter_batches(_ROWS_PER_READ, columns=wanted, use_threads=False)
        else:
            schema, batches, _ = arrow.open_batches(file)
        _require_column(path, schema.names, columns)
        number = 0
        for batch in batches:
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            for index in range(len(batch)):
                report((number + 1) * row_bytes if format == "parquet" else file.tell())
                yield number, _TableRow(arrays, index)
                number += 1


class _TableRow(Mapping[str, Any]):
    """Converts only the cells that are asked for, since converting token ids is slow."""

    def __init__(self, arrays: dict[str, Any], index: int) -> None:
        self._arrays, self._index = arrays, index

    def __getitem__(self, name: str) -> Any:
        return _without_nulls(self._arrays[name][self._index].as_py())

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _without_nulls(value: Any) -> Any:
    """Drops null fields, which a chat template would print.

    Arrow gives every object in a column all the fields that any of them has, and fills in nulls.
    """
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each) for each in value]
    return value


def _require_column(
    path: object, names: Iterable[str], columns: tuple[str, ...], note: str = ""
) -> None:
    names = list(names)
    if not any(column in names for column in columns):
        listed = ", ".join(map(repr, itertools.islice(names, 50)))
        raise ShardError(
            f"{path} has no column {columns[0]!r}; choose among {listed} with --column{note}"
        )
    if twice := sorted(name for name in fields(columns) if names.count(name) > 1):
        raise ShardError(f"{path} has several columns named {twice[0]!r}. Rename all but one")
