"""Streams the records of a corpus: each text file, line of JSON, row, or item of an iterable."""

import io
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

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


class Texts(ABC):
    """One pass over a corpus. Each record has to be read to its end before the next."""

    # What an unfinished harvest records of the corpus, and how an error names it.
    name: str
    description: str

    def __init__(self, column: str | None) -> None:
        self._columns = DEFAULT_COLUMNS if column is None else (column,)
        self._n_empty, self._first_empty = 0, ""

    @abstractmethod
    def __iter__(self) -> Iterator[Record]: ...

    @property
    @abstractmethod
    def share_read(self) -> float | None:
        """How much of the corpus has been read, from 0 to 1, if its size is known."""

    @property
    def warning(self) -> str | None:
        """The warning about the empty records so far, if there were any."""
        if not self._n_empty:
            return None
        return f"empty records were left out: {self._n_empty:,}, the first at {self._first_empty}"

    def _records(self, source: object, unit: str, found: rows.Rows) -> Iterator[Record]:
        for number, row in found:
            documents = records(row, self._columns, source, f"{unit} {number}")
            if not documents:
                self._n_empty += 1
                self._first_empty = self._first_empty or f"{unit} {number} of {source}"
            for each in documents:
                yield _cut(each) if isinstance(each, str) else each


class IterableTexts(Texts):
    """The records in a Python iterable of `length` items, if that is known."""

    name, description = "an iterable", "texts"

    def __init__(self, items: Iterator[Any], column: str | None, length: int | None) -> None:
        super().__init__(column)
        self._items, self._length, self._n_read = items, length, 0

    @property
    def share_read(self) -> float | None:
        return self._n_read / self._length if self._length else None

    def __iter__(self) -> Iterator[Record]:
        found = rows.python_rows(self.description, self._counted(), self._columns)
        return self._records(self.description, "item", found)

    def _counted(self) -> Iterator[Any]:
        for item in self._items:
            self._n_read += 1
            yield item


class FileTexts(Texts):
    """The records in some files. `given` are the files and folders that the user named."""

    def __init__(
        self,
        files: list[Path],
        column: str | None,
        format: str | None = None,
        given: Sequence[Path] = (),
    ) -> None:
        super().__init__(column)
        self._files, self._format = files, format
        self.name, self.description = ", ".join(map(_name, given)), ", ".join(map(str, given))
        # A pipe has no size.
        self._size = sum(p.stat().st_size for p in files) if all(map(Path.is_file, files)) else 0
        self._finished = 0
        self._offset: Callable[[], float] = float
        # If the user chose a column but a file is read as plain text, the file's format was
        # probably misjudged, and its markup would be harvested.
        self._is_column_needed = column not in (None, "text") and all(
            (format or format_of(path)) in (None, "text") for path in files
        )

    @property
    def share_read(self) -> float | None:
        return (self._finished + self._offset()) / self._size if self._size else None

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


def _name(path: Path) -> str:
    """A text's name without its folder, so that a harvest can resume after its texts move.

    A pipe's name can change from run to run, so it is not recorded.
    """
    return path.resolve().name if path.is_dir() else path.name if path.is_file() else "a pipe"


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
