"""Decides whether `texts` names files or holds the records themselves.

A string in a list may be either. Asking whether it exists is not enough, since a mistyped path
would then be harvested as a very short text. So strings are paths if one of them exists, texts if
one of them is clearly prose, and refused if neither is known.
"""

import errno
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vortex_rs._harvest.files import find, format_of
from vortex_rs._harvest.records import DEFAULT_COLUMNS
from vortex_rs._harvest.texts import FileTexts, IterableTexts, Texts

# The most strings that are read before deciding.
_LOOKAHEAD = 100
_LONGEST_NAME, _LONGEST_PATH, _WORDS_OF_PROSE = 255, 4096, 4
_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")
_SENTENCE_END = re.compile(r"""\w[.!?…。！？]+["'”’)]?\s*$""")
_SEPARATOR = re.compile(r"[/\\]")
_AS_RECORDS = 'A string that is meant as a text can be given as [{"text": …}]'


def open_corpus(given: Any, column: str | None, format: str | None) -> Texts:
    """Takes items from an iterable only until their kind is known, which is usually one."""
    if isinstance(given, str | os.PathLike):
        return _files([given], column, format)
    items = _iterate(given)
    start, are_paths = _read_start(items)
    if not start:
        raise ValueError("texts is empty")
    if are_paths:
        return _files(itertools.chain(start, items), column, format)
    if format is not None:
        raise ValueError(f"format is {format!r}, but texts holds records, and no files")
    _refuse_json(start[-1], column)
    length = None
    with suppress(TypeError):
        length = len(given)
    return IterableTexts(_without_paths(itertools.chain(start, items)), column, length)


def _iterate(given: Any) -> Iterator[Any]:
    """Refuses the containers whose items are not their records."""
    kind = f"texts is a {type(given).__name__}"
    if isinstance(given, Mapping):
        raise TypeError(
            f"{kind}, whose items are its keys. Give one split of a dataset, or a list of records"
        )
    if hasattr(given, "iterrows"):
        raise TypeError(f"{kind}, whose items are its columns' names. Give its to_dict('records')")
    if isinstance(given, io.IOBase):
        raise TypeError(f"{kind}, which is an open file. Give its path")
    if isinstance(given, bytes) or not (
        isinstance(given, Iterable) or hasattr(given, "__getitem__")
    ):
        raise TypeError(f"{kind}; expected a path, or an iterable of paths or of records")
    items: Iterator[Any] = iter(given)
    return items


def _read_start(items: Iterator[Any]) -> tuple[list[Any], bool]:
    """The first items, and whether they are to be taken for paths."""
    start = []
    for item in itertools.islice(items, _LOOKAHEAD):
        start.append(item)
        if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.exists(item)):
            return start, True
        if not isinstance(item, str) or _is_prose(item):
            return start, False
    is_phrases = all(" " in each and not _has_path_syntax(each) for each in start if each)
    return start, not (len(start) == _LOOKAHEAD and is_phrases)


def _has_path_syntax(text: str) -> bool:
    return bool(_SUFFIX.search(text) or _SEPARATOR.search(text))


def _is_prose(text: str) -> bool:
    if len(text) > _LONGEST_PATH or "\n" in text.strip() or _SENTENCE_END.search(text):
        return True
    if any(len(name) > _LONGEST_NAME for name in _SEPARATOR.split(text)):
        return True
    return len(text.split()) >= _WORDS_OF_PROSE and not _has_path_syntax(text)


def _files(given: Iterable[Any], column: str | None, format: str | None) -> FileTexts:
    paths = []
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"texts has both paths and a {type(each).__name__}. {_AS_RECORDS}")
        if not os.path.exists(each):
            cause = os.strerror(errno.ENOENT)
            if isinstance(each, str) and not format_of(Path(each)):
                cause += ' (a string that is meant as a text can be given as [{"text": …}])'
            raise FileNotFoundError(errno.ENOENT, cause, os.fspath(each)[:_LONGEST_PATH])
        paths.append(Path(each).absolute())
    return FileTexts(find(paths, format), column, format, paths)


def _without_paths(items: Iterator[Any]) -> Iterator[Any]:
    """A word such as "docs" may happen to name a folder, but "a.jsonl" is meant as a file."""
    for item in items:
        is_short = isinstance(item, str) and len(item) <= _LONGEST_PATH
        if isinstance(item, os.PathLike) or (
            is_short and _SUFFIX.search(item) and os.path.isfile(item)
        ):
            raise ValueError(f"texts has both records and the path {item}. {_AS_RECORDS}")
        yield item


def _refuse_json(item: Any, column: str | None) -> None:
    """Refuses the unparsed lines of a JSON Lines file, whose markup would be harvested."""
    try:
        row = json.loads(item, strict=False) if isinstance(item, str) else None
    except (ValueError, RecursionError):
        return
    if isinstance(row, dict) and row.keys() & {*DEFAULT_COLUMNS, column}:
        raise ValueError(
            f"texts has a record as a string of JSON. Parse each with json.loads. {_AS_RECORDS}"
        )
