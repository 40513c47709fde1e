"""The role of each array beside the activations, from its name or from `row_arrays`."""

import re
from collections.abc import Mapping

from vortex_rs.shards._formats.base import ArrayFile

# The user's `row_arrays`, which maps an array's name to its role.
Roles = Mapping[str, str]

# The row arguments of `fit_atlas`, and the standard names of the arrays that hold them.
ROW_ARGUMENTS = {
    "token_ids": ("token_ids", "input_ids"),
    "mask": ("attention_mask", "mask"),
    "positions": ("positions", "position_ids"),
    "exclude": ("exclude",),
    "log_frequency": ("log_frequency",),
    "covariates": ("covariates",),
}
STANDARD_NAMES = {name: role for role, names in ROW_ARGUMENTS.items() for name in names}
# The real length of each sequence, with the padding after it or before it.
LENGTHS = ("lengths", "left_padded_lengths")
IGNORE = "ignore"
# "padding" is the opposite of "mask", and "include" is the opposite of "exclude".
ROLES = (*ROW_ARGUMENTS, "padding", "include", *LENGTHS, IGNORE)

# Other names that leave no doubt, if the array holds integers.
_SYNONYMS = {
    "token_ids": re.compile(r"(input_?)?tok(en)?s?|(tok(en)?|input)s?_?ids?", re.IGNORECASE),
    "positions": re.compile(r"positions?|pos(ition)?_?(ids?|idx)", re.IGNORECASE),
    "lengths": re.compile(
        r"((seq(uence)?|input|valid|real|true)_?)?len(gth)?s?|(n|num)_?tokens", re.IGNORECASE
    ),
}


def check_roles(roles: Roles | None) -> Roles:
    if roles is None:
        return {}
    if not isinstance(roles, Mapping) or not all(isinstance(name, str) for name in roles):
        raise TypeError(f"row_arrays is {roles!r}; expected a dict such as {{'valid': 'mask'}}")
    for name, role in roles.items():
        if role not in ROLES:
            raise ValueError(f"{name} is given the role {role!r}; expected {', '.join(ROLES)}")
    return roles


def split_name(name: str) -> tuple[str, str]:
    """Splits a nested name such as "layers/3" into "layers/" and "3"."""
    start = name.rfind("/") + 1
    return name[:start], name[start:]


def stated_role(name: str, roles: Roles) -> str | None:
    """The role that the user gave this array, or else that of its standard name."""
    own = split_name(name)[1]
    return roles.get(name) or roles.get(own) or STANDARD_NAMES.get(own)


def role_of(file: ArrayFile, name: str, roles: Roles) -> str | None:
    if role := stated_role(name, roles):
        return role
    if (entry := file.entries.get(name)) is None or entry.dtype.kind not in "iu" or not entry.shape:
        return None
    own = split_name(name)[1]
    # An array "ids" with only one axis could just as well number the rows or the sequences.
    if own.lower() == "ids" and (len(entry.shape) > 1 or name in file.starts):
        return "token_ids"
    return next((role for role, pattern in _SYNONYMS.items() if pattern.fullmatch(own)), None)


def role_hint(name: str, role: str) -> str:
    """How to give an array a role, for an error message."""
    return f"--row-array {name}={role} (in Python, row_arrays={{{name!r}: {role!r}}})"
