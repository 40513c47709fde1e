"""Chooses the arrays that describe a shard's rows.

Silently dropping such an array would give a wrong atlas. So each array that could affect the result
is either used, or refused until the user gives it a role.
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.shards._contents import companions, is_float
from vortex_rs.shards._formats.base import CLEANED_BY, ArrayFile
from vortex_rs.shards._layout import Layout
from vortex_rs.shards._lengths import with_lengths
from vortex_rs.shards._roles import (
    IGNORE,
    LENGTHS,
    Roles,
    role_hint,
    role_of,
    split_name,
    stated_role,
)

# Names that suggest a choice of rows, without saying which rows are chosen.
_FLAGS = re.compile(r"mask|exclu|(^|_)(pad(ding|ded)?|valid|keep)$", re.IGNORECASE)
# Names of integers that count or number things, and so may happen to hold only 0 and 1.
_NUMBERING = re.compile(r"(^|_)(ids?|idx|index|indices)$", re.IGNORECASE)
# Names that may or may not mean a role. They matter only if no other array has that role.
_AMBIGUOUS = {
    "token_ids": re.compile(r"ids|tok(en)?s|(token|input).?ids?", re.IGNORECASE),
    "positions": re.compile(r"pos(ition)?s?(.?ids?)?", re.IGNORECASE),
}
_PACKING = re.compile(r"cu_seq_?lens.*|seq_idx")
_VALUES_PER_READ = 1 << 18


def row_arrays(
    file: ArrayFile, key: str, layout: Layout, roles: Roles, *, has_ids: bool = False
) -> tuple[dict[str, str], Layout]:
    """Returns the name of the array for each role, and the layout.

    The layout changes if an array of lengths cuts flat rows into sequences. `has_ids` says that the
    token ids come from another file.
    """
    found: dict[str, str] = {}
    unknown = []
    for name in companions(file, key, roles):
        if (role := role_of(file, name, roles)) is None:
            unknown.append(name)
        elif role != IGNORE and not (has_ids and role == "token_ids"):
            fault = _mismatch(file, role, name, layout)
            if role not in found and fault is None:
                found[role] = name
            elif role not in found:
                raise ValueError(f"{name} {fault}. To do without it, {_ignore_hint(name)}")
            elif role == "exclude" and not fault and (both := _union(file, name, found[role])):
                found[role] = both
            elif _conflicts(name, found[role], fault, roles) and (
                fault or not _are_equal(file, name, found[role])
            ):
                raise ValueError(
                    f"{name} differs from {found[role]}, and both would be the {role}. Give "
                    f"one of them another role, or {_ignore_hint(name)}"
                )
    filled = found.keys() | ({"token_ids"} if has_ids else set())
    for name in unknown:
        if name in file.entries:
            _refuse_if_ambiguous(file, name, layout, filled, found.get("mask"))
    return with_lengths(file, key, layout, found)


def _ignore_hint(name: str) -> str:
    return f"pass {role_hint(name, IGNORE)}"


def _conflicts(name: str, chosen: str, fault: str | None, roles: Roles) -> bool:
    """Whether the array `name` competes for the role that the array `chosen` already has.

    It does not if it is farther from the activations, or if only a synonym gave it the role and its
    shape is wrong.
    """
    is_as_near = split_name(name)[0] == split_name(chosen)[0]
    return is_as_near and (fault is None or stated_role(name, roles) is not None)


def _mismatch(file: ArrayFile, role: str, name: str, layout: Layout) -> str | None:
    """Why the array cannot have this role, or None if it can."""
    if name in file.unreadable:
        return file.unreadable[name]
    shape, expected, starts = file.entries[name].shape, layout.rows, file.starts.get(name)
    if role in LENGTHS:
        is_list = starts is None and len(shape) > 0 and shape[1:] in ((), (1,))
        if is_list and layout.n_sequences in (None, shape[0]):
            return None
        return f"has shape {shape}; expected one length for each sequence"
    own, wanted = (np.empty(0) if each is None else each for each in (starts, layout.starts))
    if not np.array_equal(own, wanted):
        return "has sequences of other lengths than the activations"
    allowed = [expected]
    if role == "positions" and len(expected) == 2:
        allowed += [expected[1:], (1, expected[1])]
    if role == "covariates":
        allowed.append((*expected, *shape[-1:]))
    return None if shape in allowed else f"has shape {shape}; expected {expected}, one a row"


def _parts(file: ArrayFile, name: str) -> Iterator[Array]:
    count, *inner = file.entries[name].shape
    step = max(1, _VALUES_PER_READ // max(1, math.prod(inner)))
    return (file.read(name, slice(start, start + step)) for start in range(0, count, step))


def _are_equal(file: ArrayFile, a: str, b: str) -> bool:
    return bool((file.read(a, slice(None)) == file.read(b, slice(None))).all())


def _union(file: ArrayFile, *names: str) -> str | None:
    """Of two arrays that exclude rows, the one that `apply` wrote, if it has the other's rows."""
    written, other = sorted(names, key=lambda name: split_name(name)[1] != "exclude")
    if CLEANED_BY not in file.metadata or split_name(written)[1] != "exclude":
        return None
    flags, earlier = (file.read(name, slice(None)) != 0 for name in (written, other))
    return written if (flags >= earlier).all() else None


def _refuse_if_ambiguous(
    file: ArrayFile, name: str, layout: Layout, filled: set[str], mask: str | None
) -> None:
    """Raises if an array that has no role looks as if it should have one."""
    own, shape = split_name(name)[1], file.entries[name].shape
    is_for_each_row = bool(shape) and math.prod(shape) == layout.n_rows
    is_for_each_sequence = shape[:1] in (layout.rows[:1], (layout.n_sequences,))
    is_activations = is_float(file.entries[name]) and shape[1:] == layout.stored[1:]
    is_named_as_flags = _FLAGS.search(own) and (
        is_for_each_row or (is_for_each_sequence and not is_activations)
    )
    if is_named_as_flags or (is_for_each_row and _holds_flags(file, name)):
        if mask is None or not _repeats(file, name, mask):
            raise ValueError(
                f"{name} may say which rows to use, but its sense is unknown. Say what it is with "
                f"{role_hint(name, 'ROLE')}, where ROLE is mask (True on real rows), padding "
                "(True on padding), exclude or include (True on rows to leave out of the fit, or "
                "to keep in it), or ignore"
            )
        return
    for role, pattern in _AMBIGUOUS.items():
        if is_for_each_row and role not in filled and pattern.fullmatch(own):
            raise ValueError(
                f"{name} may be the rows' {role}. If it is, pass {role_hint(name, role)}, and "
                f"otherwise {name}={IGNORE}"
            )
    if _PACKING.fullmatch(own) and len(layout.rows) == 2 and "positions" not in filled:
        raise ValueError(
            f"{name} suggests that a sequence holds several documents, but there are no "
            f"positions. Save position_ids too or, to count through them, {_ignore_hint(name)}"
        )
    if own == "token_counts":
        raise ValueError(
            f"{name} cannot be used, since tokens are counted in the files' own ids. Save each "
            f"row's log_frequency in place of the ids, or {_ignore_hint(name)}"
        )


def _holds_flags(file: ArrayFile, name: str) -> bool:
    """Whether the array is boolean, or has both 0 and 1 and no other number."""
    entry = file.entries[name]
    if entry.dtype.kind == "b":
        return True
    if not (entry.dtype.kind in "iu" or is_float(entry)) or _NUMBERING.search(split_name(name)[1]):
        return False
    ones = 0
    for part in _parts(file, name):
        if not ((part == 0) | (part == 1)).all():
            return False
        ones += int(np.count_nonzero(part))
    return 0 < ones < math.prod(entry.shape)


def _repeats(file: ArrayFile, name: str, mask: str) -> bool:
    """Whether the array equals the mask or its opposite, and so adds nothing to the mask."""
    if file.entries[name].shape != file.entries[mask].shape:
        return False
    agrees = (file.read(name, slice(None)) != 0) == (file.read(mask, slice(None)) != 0)
    return bool(agrees.all() or not agrees.any())
