"""Arrays of sequence lengths, which either mark padding or cut flat rows into sequences."""

from dataclasses import replace

import numpy as np

from vortex_rs._core.arrays import Array
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._layout import Layout
from vortex_rs.shards._roles import IGNORE, LENGTHS, role_hint

# How many of the shortest sequences are inspected to see which side their padding is on.
_SAMPLE = 8


def real_rows(role: str, lengths: Array, length: int) -> Array:
    """The mask of sequences that are padded to `length`."""
    mask: Array = np.arange(length) < lengths.reshape(-1, 1)
    return mask if role == "lengths" else mask[:, ::-1]


def with_lengths(
    file: ArrayFile, key: str, layout: Layout, names: dict[str, str]
) -> tuple[dict[str, str], Layout]:
    """Checks any array of lengths in `names`, which maps roles to arrays' names.

    Lengths of flat rows become part of the returned layout. Otherwise they stay in the returned
    names only if they are needed to build the mask.
    """
    names = dict(names)
    for role in [role for role in LENGTHS if role in names]:
        name = names.pop(role)
        lengths = _read(file, name)
        if layout.n_sequences is None:
            if (total := int(lengths.sum())) != layout.n_rows:
                raise _refusal(name, f"adds up to {total:,}, but there are {layout.n_rows:,} rows")
            layout = replace(layout, starts=np.r_[0, lengths.cumsum()])
        elif layout.starts is not None:
            if not np.array_equal(lengths, np.diff(layout.starts)):
                raise _refusal(name, "differs from the lengths of the sequences as they are stored")
        elif (longest := int(lengths.max(initial=0))) > layout.rows[1]:
            raise _refusal(name, f"goes up to {longest:,}, in sequences of {layout.rows[1]:,} rows")
        elif flags := next((each for each in ("mask", "padding") if each in names), None):
            marked = np.count_nonzero(file.read(names[flags], slice(None)), axis=1)
            real = marked if flags == "mask" else layout.rows[1] - marked
            # A tokenizer's own `length` counts the padding too, and so adds nothing to the mask.
            if (lengths != real).any() and (lengths != layout.rows[1]).any():
                raise _refusal(name, f"disagrees with {names[flags]} on the number of real rows")
        elif role == "lengths" and _is_left_padded(file, key, layout, names, lengths):
            raise ValueError(
                f"{name} would put the padding after each sequence, but it seems to come before. "
                f"If so, pass {role_hint(name, LENGTHS[1])}. If not, save an attention_mask"
            )
        else:
            names[role] = name
    return names, layout


def _refusal(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} {fault}. To do without it, pass {role_hint(name, IGNORE)}")


def _read(file: ArrayFile, name: str) -> Array:
    stored = file.read(name, slice(None)).reshape(-1)
    with np.errstate(invalid="ignore"):
        lengths = stored.astype(np.int64)
    if (lengths != stored).any() or (lengths < 0).any():
        raise _refusal(name, "has lengths that are negative or not whole")
    return lengths


def _is_left_padded(
    file: ArrayFile, key: str, layout: Layout, names: dict[str, str], lengths: Array
) -> bool:
    """Whether short sequences start, but do not end, with one repeated value, as padding is.

    It looks at the token ids or, if there are none, at the activations.
    """
    length = layout.rows[1]
    shortest = [int(n) for n in np.argsort(lengths, kind="stable") if lengths[n]][:_SAMPLE]
    gaps = {n: length - int(lengths[n]) for n in shortest if lengths[n] < length}
    if max(gaps.values(), default=0) < 2:
        return False
    heads, tails = [], []
    for n, gap in gaps.items():
        rows = file.read(names.get("token_ids", key), slice(n, n + 1))
        [rows] = rows if "token_ids" in names else layout.as_rows(rows)
        heads.append(rows[:gap])
        tails.append(rows[-gap:])
    return _is_constant(np.concatenate(heads)) and not _is_constant(np.concatenate(tails))


def _is_constant(rows: Array) -> bool:
    """Bytes are compared, since padding may be NaN."""
    return len({row.tobytes() for row in rows}) == 1
