"""Finds the activations among a file's arrays, and the arrays that give one value for each row."""

import re
from collections.abc import Iterator

import numpy as np

from vortex_rs import _arrays
from vortex_rs._arrays import Entry
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._layout import Layout, is_plain, readings

# The names under which a file may hold each row argument, in order of preference.
ROW_ARRAYS = {
    "token_ids": ("token_ids", "input_ids"),
    "mask": ("attention_mask", "mask"),
    "positions": ("positions", "position_ids"),
    "exclude": ("exclude",),
    "log_frequency": ("log_frequency",),
    "covariates": ("covariates",),
}
_RESERVED = {name for names in ROW_ARRAYS.values() for name in names}
# Names that suggest a row argument, without being one of its own.
_NEAR_MISSES = {
    "token_ids": re.compile(r"^(tok(en)?s|ids|(token|input).?ids?)$", re.IGNORECASE),
    "mask": re.compile(r"mask|^(is_)?pad|^(seq\w*_?)?len(gth)?s$", re.IGNORECASE),
    "positions": re.compile(r"^pos(ition)?s?(.?ids?)?$", re.IGNORECASE),
    "exclude": re.compile(r"exclu", re.IGNORECASE),
}


def is_float(entry: Entry) -> bool:
    return entry.dtype in _arrays.FLOAT_DTYPES or entry.dtype.kind == "f"


def _split(name: str) -> tuple[str, str]:
    """The dict that holds an array, with its slash, and the array's own name."""
    start = name.rfind("/") + 1
    return name[:start], name[start:]


def candidates(file: ArrayFile) -> list[str]:
    """The arrays that could be the activations."""
    floats = (name for name, entry in file.entries.items() if is_float(entry))
    return [n for n in floats if len(file.entries[n].shape) > 1 and _split(n)[1] not in _RESERVED]


def activations(file: ArrayFile, key: str | None) -> str:
    floats = [name for name, entry in file.entries.items() if is_float(entry)]
    likely = candidates(file) or [name for name in floats if _split(name)[1] not in _RESERVED]
    plain = [name for name in likely if name not in file.nested] or likely
    if key is None and len(plain) == 1:
        key = plain[0]
    if key is not None and key in floats:
        if len(shape := file.entries[key].shape) < 2 or (0 in shape[2:] + shape[-1:] and shape[0]):
            raise ValueError(
                f"{key} has shape {shape}; expected (sequences, length, dims) or (rows, dims)"
            )
        return key
    if key in file.unreadable:
        raise ValueError(f"{key} {file.unreadable[key]}")
    if not likely:
        reasons = "".join(f"; {name} {why}" for name, why in list(file.unreadable.items())[:3])
        raise ValueError(f"it has no array of {_arrays.FLOAT_NAMES}{reasons}")
    problem = "it has several float arrays" if key is None else f"it has no float array {key!r}"
    raise ValueError(f"{problem}; choose among {', '.join(map(repr, likely))} with --key")


def names_of(argument: str, file: ArrayFile, key: str) -> list[str]:
    """The arrays with one of this argument's names, the nearest to the activations first.

    A dict that holds other activations is theirs alone.
    """
    others, found = {_split(name)[0] for name in candidates(file)}, []
    for name in (*file.entries, *file.unreadable):
        place, own = _split(name)
        if own in ROW_ARRAYS[argument] and name != key:
            depth = len(place) if key.startswith(place) else -1
            if depth >= 0 or place not in others:
                found.append((-depth, ROW_ARRAYS[argument].index(own), name))
    return [name for *_, name in sorted(found)]


def layout_of(file: ArrayFile, key: str) -> Layout:
    """Only token ids can show that an axis is one of heads."""
    shape, starts = file.entries[key].shape, file.starts.get(key)
    ids = [name for name in names_of("token_ids", file, key) if name in file.entries][:1]
    possible = readings(shape, starts)
    for layout in possible:
        if ids and file.entries[ids[0]].shape == layout.rows:
            return layout
    if is_plain(shape, starts):
        return possible[0]
    if ids:
        expected = " or ".join(str(layout.rows) for layout in possible)
        raise ValueError(
            f"{ids[0]} has shape {file.entries[ids[0]].shape}; expected {expected}, for {key} of "
            f"shape {shape}"
        )
    raise ValueError(
        f"{key} has shape {shape}, which is ambiguous without token ids: an axis could be one of "
        "heads, layers or batches. Save token_ids of (sequences, length) with it, give "
        "--token-ids, or reshape it to (sequences, length, dims)"
    )


def row_arrays(
    file: ArrayFile, key: str, layout: Layout, *, strict: bool = True
) -> tuple[dict[str, str], list[str]]:
    """The array for each row argument that the file has, and remarks on those left unused.

    If `strict`, one that lies beside the activations and does not fit them is refused.
    """
    found: dict[str, str] = {}
    remarks = []
    for argument in ROW_ARRAYS:
        for name in names_of(argument, file, key):
            fault = _fault(file, argument, name, layout)
            if argument in found:
                if fault or not _are_equal(file, name, found[argument]):
                    remarks.append(f"{name} differs from {found[argument]}, and is not used")
            elif fault is None:
                found[argument] = name
            elif strict and key.startswith(_split(name)[0]):
                raise ValueError(f"{name} {fault}")
            else:
                remarks.append(f"{name} {fault}, so it is not used")
    if len(layout.stored) == 4 and len(layout.rows) == 2 and layout.stored[1] == layout.stored[2]:
        remarks.append(
            f"{key} is read as (sequences, length, heads, dims), though it has as many heads as "
            "steps, and could have them first"
        )
    return found, [*remarks, *_near_misses(file, layout, found)]


def _fault(file: ArrayFile, argument: str, name: str, layout: Layout) -> str | None:
    if name in file.unreadable:
        return file.unreadable[name]
    shape, expected, starts = file.entries[name].shape, layout.rows, file.starts.get(name)
    own, wanted = (np.empty(0) if each is None else each for each in (starts, layout.starts))
    if not np.array_equal(own, wanted):
        return "has sequences of other lengths than the activations"
    allowed = [expected]
    if argument == "positions" and len(expected) == 2:
        allowed += [expected[1:], (1, expected[1])]
    if argument == "covariates":
        allowed.append((*expected, *shape[-1:]))
    return None if shape in allowed else f"has shape {shape}; expected {expected}, one a row"


def _are_equal(file: ArrayFile, a: str, b: str) -> bool:
    return bool((file.read(a, slice(None)) == file.read(b, slice(None))).all())


def _near_misses(file: ArrayFile, layout: Layout, found: dict[str, str]) -> Iterator[str]:
    for name, (shape, _) in file.entries.items():
        own = _split(name)[1]
        if own == "token_counts":
            yield f"{name} is not used, since tokens are counted in the files' own ids"
        if own in _RESERVED or shape not in (layout.rows, (layout.n_sequences,)):
            continue
        for argument, pattern in _NEAR_MISSES.items():
            has_own = argument in found or (argument == "mask" and layout.starts is not None)
            if not has_own and pattern.search(own):
                yield f"{name} is not used; only an array named {ROW_ARRAYS[argument][0]} would be"
