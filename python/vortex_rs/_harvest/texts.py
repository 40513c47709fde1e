"""Streams the records of a corpus: each text file, line of JSON, or row of a table."""

import io
import itertools
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from vortex_rs._harvest import rows
from vortex_rs._harvest.decoding import check_encoding, decoded
from vortex_rs._harvest.files import format_of
from vortex_rs._harvest.records import DEFAULT_COLUMNS, Chat, TokenIds, records
from vortex_rs.shards._interface import ShardError, reading

# The characters that are read and tokenised at a time.
BLOCK = 1 << 16
# The start of a JSON object, or of an array of objects.
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

# The text of one record, in blocks.
Text = Iterator[str]
Record = Text | TokenIds | Chat


class Texts:
    """One pass over some files. Each record has to be read to its end before the next."""

    def __init__(self, files: list[Path], column: str | None, format: str | None = None) -> None:
        self._files, self._format = files, format
        self._columns = DEFAULT_COLUMNS if column is None else (column,)
        # A pipe has no size.
        self._size = sum(p.stat().st_size for p in files) if all(map(Path.is_file, files)) else 0
        self._finished = 0
        self._offset: Callable[[], float] = float
        self._n_empty, self._first_empty = 0, ""
        # If the user chose a column but a file is read as plain text, the file's format was
        # probably misjudged, and its markup would be harvested.
        self._is_column_needed = column not in (None, "text") and all(
            (format or format_of(path)) in (None, "text") for path in files
        )

    @property
    def share_read(self) -> float | None:
        return (self._finished + self._offset()) / self._size if self._size else None

    @property
    def warning(self) -> str | None:
        """The warning about the empty records so far, if there were any."""
        if not self._n_empty:
            return None
        return f"empty records were left out: {self._n_empty:,}, the first at {self._first_empty}"

    def __iter__(self) -> Iterator[Record]:
        for path in self._files:
            yield from self._read(path)
            self._finished, self._offset = self._finished + path.stat().st_size, float

    def check_starts(self, count: int | None) -> None:
        """Reads the start of the first `count` files, to find a fault before the model has run."""
        for path in self._files[:count]:
            # On some systems, a second reader of /dev/stdin continues where the first stopped.
            if path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd")):
                with closing(self._read(path)) as found:
                    if isinstance(first := next(found, None), Iterator):
                        next(first, None)
        self._n_empty, self._first_empty = 0, ""

    def _read(self, path: Path) -> Generator[Record]:
        format = self._format or format_of(path)
        with reading(path):
            if format in ("parquet", "arrow"):
                found = rows.table_rows(path, format, self._columns, self._set_offset)
                yield from self._records(path, "row", found)
                return
            with path.open("rb") as file, decoded(path, file) as text:
                self._offset = lambda: 0 if file.closed else file.tell()
                yield from self._read_text(path, text, format)

    def _set_offset(self, place: float) -> None:
        self._offset = lambda: place

    def _read_text(
        self, path: Path, text: io.TextIOWrapper, format: str | None
    ) -> Iterator[Record]:
        start, note = "", ""
        if format in (None, "text"):
            start = text.read(BLOCK)
            if not self._format:
                format = self._format_by_start(start, is_named_text=format == "text")
                note = f". It starts like {format}; to read it as plain text, use --format text"
        if format == "text":
            if self._is_column_needed:
                raise ShardError(
                    f"column is {self._columns[0]!r}, but {path} is read as plain text, which has "
                    "no columns. If it has, give its format with --format"
                )
            yield _blocks(path, start, text)
            return
        lines = itertools.chain(io.StringIO(start + text.readline()), text)
        if format == "jsonl":
            found = rows.json_rows(path, lines, self._columns)
        else:
            found = rows.csv_rows(path, lines, self._columns, "\t" if format == "tsv" else ",")
        try:
            yield from self._records(path, "line", found)
        except ShardError as error:
            raise ShardError(f"{error}{note}") from None

    def _format_by_start(self, start: str, *, is_named_text: bool) -> str:
        """Guesses the format from the text: a pipe has no suffix, and records are often in .txt."""
        if _JSON.match(start):
            return "jsonl"
        header, _, body = start.lstrip("\n").partition("\n")
        names = [name.strip('"') for name in re.split("[,;\t]", header)]
        if body and set(names) & set(self._columns) and (len(names) > 1 or not is_named_text):
            return "tsv" if "\t" in header else "csv"
        return "text"

    def _records(self, path: Path, unit: str, found: rows.Rows) -> Iterator[Record]:
        for number, row in found:
            documents = records(row, self._columns, path, f"{unit} {number}")
            if not documents:
                self._n_empty += 1
                self._first_empty = self._first_empty or f"{unit} {number} of {path}"
            for each in documents:
                yield _cut(each) if isinstance(each, str) else each


def _cut(text: str) -> Text:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _blocks(path: Path, block: str, file: io.TextIOWrapper) -> Text:
    line = 1
    with reading(path):
        while block:
            check_encoding(path, line, block)
            line += block.count("\n")
            yield block
            block = file.read(BLOCK)
