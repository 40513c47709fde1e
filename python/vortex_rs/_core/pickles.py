"""The version number in the pickled state of the atlas's public classes.

A pickle outlives the code that wrote it. So a class pickles a dict of plain data with a version
number, and names no private class. A state without the number is from an older release, and the
class passes it to `_migrations`.
"""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]
VERSION = 1
_KEY = "pickle_version"


def with_version(state: State) -> State:
    return {_KEY: VERSION} | state


def current_state(owner: object, state: State, migrate: Callable[[State], State] = dict) -> State:
    """The state that was pickled for `owner`, in today's form and without its version number.

    Args:
        migrate: Converts a state that has no version number. By default its form is unchanged.
    """
    if _KEY not in state:
        return migrate(state)
    if state[_KEY] != VERSION:
        raise ValueError(
            f"this {type(owner).__name__} was pickled with version {state[_KEY]}, and this release "
            f"reads only up to {VERSION}. Upgrade vortex-rs to read newer ones"
        )
    return {name: value for name, value in state.items() if name != _KEY}
