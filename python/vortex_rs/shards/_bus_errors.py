"""Names the likely cause when a memory-mapped file shrinks while it is being read.

Touching a page that the file no longer has raises SIGBUS, which cannot be turned into an exception.
Copying each piece first would avoid that, but would make a fit twice as slow.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vortex_rs import _native

# One message for each open `bus_error_context`, on any thread. SIGBUS prints the latest.
_lines: list[bytes] = []


@contextmanager
def bus_error_context(path: Path) -> Iterator[None]:
    line = os.fsencode(
        f"Error: {path} cannot be read: most likely another program cut it short, or the file of "
        "its token ids, while it was in use. Otherwise its disk or network mount failed (SIGBUS)\n"
    )
    _lines.append(line)
    try:
        _native.explain_bus_errors(line)
        yield
    finally:
        _lines.remove(line)
        _native.explain_bus_errors(next(iter(_lines[-1:]), None))
