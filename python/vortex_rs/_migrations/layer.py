"""Pickles of `VortexSSM` from older releases."""

from typing import Any


def layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """A layer from before `stable=None` existed keeps the mode that it was made with."""
    return {"_follows_checkpoint": False} | state
