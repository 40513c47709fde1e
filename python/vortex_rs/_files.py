"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]
PARTIAL = ".partial"


@contextmanager
def replacing(path: StrPath, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Gives a hidden file, beside `path` or in `scratch`, that becomes `path` if all goes well."""
    path = Path(path)
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
