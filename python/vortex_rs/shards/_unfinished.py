"""Marks and detects folders that a command filled only in part.

Such a folder must not pass for a whole corpus, since it would give a different atlas.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vortex_rs._migrations.shards import has_unmarked_interruption
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._harvest_folder import UNFINISHED
from vortex_rs.shards._manifest import MANIFEST_FOLDER, path_hash

_MARKER = "unfinished-"


def refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        job = "harvest"
    elif _markers(folder) or has_unmarked_interruption(folder / MANIFEST_FOLDER):
        job = "apply"
    else:
        return
    raise ShardError(
        f"{folder} is an unfinished {job}. Run the same {job} command again to finish it, or name "
        "the shards one by one to use those that are there"
    )


@contextmanager
def marked_unfinished(
    folder: Path, inputs: list[Path], names: list[str], has_written: Callable[[], bool]
) -> Iterator[None]:
    """Marks the folder while `apply` writes the files of these `names`.

    Each list of inputs has its own marker, so that cleaning one shard does not clear the marker of
    an interrupted run over many. A fault before the first output leaves no new marker.
    """
    command = hashlib.sha256("".join(map(path_hash, inputs)).encode()).hexdigest()[:16]
    marker = folder / MANIFEST_FOLDER / f"{_MARKER}{command}"
    marker.parent.mkdir(exist_ok=True)
    is_new = not marker.exists()
    try:
        marker.write_text(json.dumps(names))
        yield
    except BaseException:
        if is_new and not has_written():
            marker.unlink(missing_ok=True)
        raise
    marker.unlink()
    for other in _markers(folder):
        with suppress(ValueError):
            if set(json.loads(other.read_bytes())) <= set(names):
                other.unlink()


def _markers(folder: Path) -> list[Path]:
    return list((folder / MANIFEST_FOLDER).glob(f"{_MARKER}{'?' * 16}"))
