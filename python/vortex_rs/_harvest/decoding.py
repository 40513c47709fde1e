"""Turns a file's bytes into text, and names the line at fault if they are not UTF-8."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from vortex_rs._core.extras import needs
from vortex_rs.shards._interface import ShardError

# Bytes that are not UTF-8 are read as these surrogates, so that the fault can be given a line.
SURROGATE = re.compile("[\ud800-\udfff]")


def _zstandard(file: BinaryIO) -> Any:
    with needs("arrow"):
        import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


COMPRESSED: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
    ".zstd": _zstandard,
}


def decoded(path: Path, file: BinaryIO) -> io.TextIOWrapper:
    expand = COMPRESSED.get(path.suffix.lower())
    return io.TextIOWrapper(expand(file) if expand else file, "utf-8-sig", "surrogateescape")


def check_encoding(path: Path, first_line: int, text: str) -> None:
    if bad := SURROGATE.search(text):
        line, byte = first_line + text.count("\n", 0, bad.start()), ord(bad[0]) & 0xFF
        is_utf16 = text.startswith(("\udcff\udcfe", "\udcfe\udcff"))
        cause = "it is UTF-16 or UTF-32" if is_utf16 else f"line {line} has the byte {byte:#x}"
        raise ShardError(f"{path} is not UTF-8 text: {cause}. {_remedy(path)}")
    if "\0" in text:
        raise ShardError(
            f"{path} has NUL bytes, so it is not UTF-8 text. It may be UTF-16. {_remedy(path)}"
        )


def _remedy(path: Path) -> str:
    if path.is_file():
        return "Save it as UTF-8"
    return "A pipe must carry UTF-8, so give a compressed, Parquet or Arrow file by its name"
