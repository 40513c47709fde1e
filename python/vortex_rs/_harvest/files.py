"""Finds the files of a corpus, and tells their format from their names."""

import re
from collections.abc import Iterator
from pathlib import Path

from vortex_rs._harvest.decoding import COMPRESSED
from vortex_rs.shards._interface import ShardError, arrow, natural_sorted, reading

_SUFFIXES = {
    "text": (".txt", ".text", ".md", ".markdown", ".rst"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv",),
    "parquet": (".parquet",),
    "arrow": (".arrow", ".feather"),
}
FORMATS = tuple(_SUFFIXES)
# Files that describe a corpus, and are skipped. In a folder of text files alone, one that has a
# text suffix, such as README.md, counts as a document.
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)(\.(txt|md|rst|cff))?|dataset_infos?\.json",
    re.IGNORECASE,
)
# Files that never hold a document: pictures, shards, and what Windows leaves in folders.
_NO_DOCUMENT = re.compile(
    r".*\.(png|jpe?g|gif|svg|webp|ico|safetensors)|thumbs\.db|desktop\.ini", re.IGNORECASE
)


def format_of(path: Path) -> str | None:
    """The format that the suffix names, before any suffix for compression."""
    name = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
    return next((key for key, known in _SUFFIXES.items() if name.suffix.lower() in known), None)


def find(given: list[Path], format: str | None) -> list[Path]:
    """Replaces each folder by its files. With a `format`, their suffixes do not matter."""
    return [
        file for path in given for file in (_in_folder(path, format) if path.is_dir() else [path])
    ]


def _in_folder(folder: Path, format: str | None) -> list[Path]:
    files = [path for path in _walk(folder, ()) if not _NO_DOCUMENT.fullmatch(path.name)]
    kinds = {format or format_of(path) for path in files if not _is_description(path)}
    is_prose = kinds <= {"text"}
    files = [
        path
        for path in files
        if not _is_description(path) or (is_prose and format_of(path) == "text")
    ]
    if unknown := [path for path in files if not (format or format_of(path))]:
        others = f" and {len(unknown) - 1:,} more" if len(unknown) > 1 else ""
        raise ShardError(
            f"{folder} has files of unknown format, which may hold documents: "
            f"{unknown[0].relative_to(folder)}{others}. Name the files to read in place of the "
            "folder, or give the format of all with --format"
        )
    if not files:
        raise ShardError(f"there is no text in {folder}")
    return files


def _is_description(path: Path) -> bool:
    return bool(_DESCRIPTION.fullmatch(path.name))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """A folder's visible files, then those of its subfolders. A saved dataset lists its own."""
    if (real := folder.resolve()) in above:
        # A link back to a folder that is already being read.
        return
    with reading(folder):
        splits = arrow.splits(folder)
        listed = arrow.dataset_files(splits[0] if len(splits) == 1 else folder)
        entries = natural_sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if listed is not None:
        yield from listed
        return
    yield from (path for path in entries if not path.is_dir())
    for inner in filter(Path.is_dir, entries):
        yield from _walk(inner, (*above, real))
