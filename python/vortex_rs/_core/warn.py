"""Warnings that point at the user's own call."""

import inspect
import warnings


def warn(message: str) -> None:
    """Issues a `UserWarning` that points at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("vortex_rs."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
