"""Finds the activations among a file's arrays, and the other arrays that go with them."""

from vortex_rs._core import arrays
from vortex_rs._core.arrays import Entry
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._layout import Layout, is_unambiguous, possible_layouts
from vortex_rs.shards._roles import Roles, role_of, split_name, stated_role


def is_float(entry: Entry) -> bool:
    return entry.dtype in arrays.FLOAT_DTYPES or entry.dtype.kind == "f"


def candidates(file: ArrayFile, roles: Roles) -> list[str]:
    """The arrays that could be the activations."""
    floats = (name for name, entry in file.entries.items() if is_float(entry))
    return [n for n in floats if len(file.entries[n].shape) > 1 and not stated_role(n, roles)]


def activations(file: ArrayFile, key: str | None, roles: Roles) -> str:
    """The name of the array of activations: `key` if given, or else the only candidate."""
    floats = [name for name, entry in file.entries.items() if is_float(entry)]
    likely = candidates(file, roles) or [name for name in floats if not stated_role(name, roles)]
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
        raise ValueError(f"it has no array of {arrays.FLOAT_NAMES}{reasons}")
    problem = "it has several float arrays" if key is None else f"it has no float array {key!r}"
    raise ValueError(f"{problem}; choose among {', '.join(map(repr, likely))} with --key")


def companions(file: ArrayFile, key: str, roles: Roles) -> list[str]:
    """The other arrays that may describe the rows of the activations `key`, nearest first.

    In a file of nested dicts, the nearest arrays share the deepest dict with `key`. Arrays in a
    dict that holds other activations belong to those, and are left out. Among arrays that are
    equally near, those with a stated role come first.
    """
    others, found = {split_name(name)[0] for name in candidates(file, roles)}, []
    for name in (*file.entries, *file.unreadable):
        place = split_name(name)[0]
        depth = len(place) if key.startswith(place) else -1
        if name != key and (depth >= 0 or place not in others):
            found.append((-depth, not stated_role(name, roles), name))
    return [name for *_, name in sorted(found)]


def exclude_name(file: ArrayFile, key: str, roles: Roles) -> str | None:
    """Where `apply` may write its `exclude`. None if the name means something else here."""
    own = (name for name in companions(file, key, roles) if split_name(name)[1] == "exclude")
    name = next(own, "exclude")
    is_free = name != key and stated_role(name, roles) == "exclude"
    return name if file.has_names and is_free else None


def token_id_arrays(file: ArrayFile, key: str, roles: Roles) -> list[str]:
    names = (name for name in companions(file, key, roles) if name in file.entries)
    return [name for name in names if role_of(file, name, roles) == "token_ids"]


def layout_of(file: ArrayFile, key: str, roles: Roles) -> Layout:
    """Decides which axes of the activations are rows, and which are dims.

    An axis of attention heads cannot be told from the activations' shape alone, so the shape of the
    token ids decides.
    """
    shape, starts = file.entries[key].shape, file.starts.get(key)
    ids = token_id_arrays(file, key, roles)
    possible = possible_layouts(shape, starts)
    for layout in possible:
        if ids and file.entries[ids[0]].shape == layout.rows:
            return layout
    if is_unambiguous(shape, starts):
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
