"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps imports, so that a missing package is reported with the extra that provides it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with the '{extra}' extra, "
            f"vortex-rs[{extra}]: in a clone, run pip install '.[{extra}]'",
            name=error.name,
        ) from error
