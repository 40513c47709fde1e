"""The folder that a harvest fills, and how an interrupted harvest resumes in it.

Each shard's metadata holds the settings that made it. A later run tokenises the texts again, and
keeps the shards whose settings and tokens match. While the harvest is unfinished, each layer's
folder also has a hidden marker file, which holds the settings and the command's other arguments.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from vortex_rs._core.arrays import Array, Entry
from vortex_rs._core.files import atomic_write, locked, remove_partials
from vortex_rs._core.safetensors import Writer
from vortex_rs._harvest.layers import Layer, folder_name
from vortex_rs._migrations.shards import recorded_model_name
from vortex_rs.atlas._distributed import public_name
from vortex_rs.shards._interface import (
    CLEANED_BY,
    FORMATS,
    LAYER_FOLDER,
    SHARD_FILE,
    UNFINISHED,
    ShardError,
    is_cleaned,
    open_file,
    reading,
    visible_files,
)

_REMEDY = "Choose another out, or remove that one"

Settings = dict[str, str]


class Output:
    def __init__(
        self, root: Path, layers: list[Layer], settings: Settings, marker_settings: Settings
    ) -> None:
        """`settings` go into the shards and the markers; `marker_settings` into markers only."""
        self._root, self.marker_settings = root, marker_settings
        self._folders = {n: root / folder_name(n) if len(layers) > 1 else root for n in layers}
        self.settings = {n: settings | {"layer": str(n)} for n in layers}
        self._is_marked = False

    def paths(self, index: int) -> dict[Layer, Path]:
        return {n: each / f"shard-{index:05}.safetensors" for n, each in self._folders.items()}

    def check(self) -> None:
        """Raises if the folder has anything that another command wrote."""
        if not self._root.exists():
            return
        inner = (p for p in sorted(self._root.iterdir()) if LAYER_FOLDER.fullmatch(p.name))
        for folder in (self._root, *inner):
            if folder not in self._folders.values() and _is_used(folder):
                raise ShardError(
                    f"{folder} has other layers' shards, which would be mixed with the new ones. "
                    + _REMEDY
                )
        for layer, folder in self._folders.items():
            if (marker := folder / UNFINISHED).exists():
                with reading(marker):
                    found = dict(json.loads(marker.read_bytes()))
                _compare(folder, found, self.settings[layer] | self.marker_settings)
            for path in _shards(folder):
                with reading(path):
                    found = open_file(path).metadata if SHARD_FILE.fullmatch(path.name) else {}
                # `apply` keeps a shard's name and metadata.
                if "weights" not in found or CLEANED_BY in found or is_cleaned(path):
                    raise ShardError(
                        f"{path} exists, and would be mixed with the new shards; choose another out"
                    )
                _compare(folder, found, self.settings[layer])
        unused = [folder for folder in self._folders.values() if not _is_used(folder)]
        if unused and any(map(_shards, self._folders.values())):
            raise ShardError(f"{self._root} has a harvest without {unused[0].name}. {_REMEDY}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder during the harvest, and removes the markers when it ends.

        An error before the first shard leaves nothing behind, so that a corrected command is not
        refused as a different harvest.
        """
        with locked(self._root, "harvest"):
            self.check()
            for folder in self._folders.values():
                remove_partials(folder)
            try:
                yield
            except Exception:
                if not any(map(_shards, self._folders.values())):
                    self._unmark()
                    for folder in set(self._folders.values()) - {self._root}:
                        with suppress(OSError):
                            folder.rmdir()
                raise
            self._unmark()

    def missing(self, index: int, rows: dict[str, Array]) -> list[Layer]:
        """The layers that lack shard `index`. Raises if an existing shard has other tokens."""
        for path in filter(Path.exists, self.paths(index).values()):
            with reading(path):
                file = open_file(path)
                same = all(np.array_equal(file.read(k, slice(None)), x) for k, x in rows.items())
            if not same:
                raise _other_texts(path)
        return [layer for layer, path in self.paths(index).items() if not path.exists()]

    def activations(self, index: int, layer: Layer, count: int) -> Array:
        """Those of the first `count` windows of a shard that exists."""
        with reading(path := self.paths(index)[layer]):
            return np.array(open_file(path).read("activations", slice(count)))

    def check_end(self, count: int) -> None:
        """Raises if there are more shards than the texts gave."""
        for folder in self._folders.values():
            if extra := _shards(folder)[count:]:
                raise _other_texts(extra[0])

    @contextmanager
    def writing(
        self, index: int, rows: dict[str, Array], activations: dict[Layer, Entry]
    ) -> Iterator[dict[Layer, Writer]]:
        """Gives a writer for each of these layers, to which the activations are appended."""
        self._mark()
        entries, writers = {name: Entry(x.shape, x.dtype) for name, x in rows.items()}, {}
        with ExitStack() as files:
            for layer, entry in activations.items():
                file = files.enter_context(atomic_write(self.paths(index)[layer]))
                writer = Writer(file, {"activations": entry} | entries, self.settings[layer])
                for name, values in rows.items():
                    writer.append(name, values)
                writers[layer] = writer
            yield writers

    def _mark(self) -> None:
        if self._is_marked:
            return
        for layer, folder in self._folders.items():
            folder.mkdir(exist_ok=True)
            with atomic_write(folder / UNFINISHED) as file:
                file.write(json.dumps(self.settings[layer] | self.marker_settings).encode())
        self._is_marked = True

    def _unmark(self) -> None:
        for folder in self._folders.values():
            (folder / UNFINISHED).unlink(missing_ok=True)


def _shards(folder: Path) -> list[Path]:
    """The activation files in a folder, without any atlas that was saved there."""
    files = visible_files(folder, FORMATS) if folder.is_dir() else []
    return [path for path in files if SHARD_FILE.fullmatch(path.name) or not _is_atlas(path)]


def _is_atlas(path: Path) -> bool:
    with suppress(Exception):
        return path.suffix == ".safetensors" and open_file(path).is_atlas
    return False


def _is_used(folder: Path) -> bool:
    return (folder / UNFINISHED).exists() or bool(_shards(folder))


def _compare(folder: Path, found: Settings, own: Settings) -> None:
    found = found | {"model": public_name(found.get("model", ""))}
    for name, value in own.items():
        if not _agrees(name, found, own):
            raise ShardError(
                f"{folder} has a different harvest, which would be mixed with this one: its "
                f"{name} is {found.get(name)}, and not {value}. {_REMEDY}"
            )


def _agrees(name: str, found: Settings, own: Settings) -> bool:
    """Whether the setting `name` matches. For the model, digests decide if both sides have one."""
    has_digests = "digest" in found and "digest" in own
    if name == "model":
        if has_digests:
            return True
        return recorded_model_name(found[name]) in (None, PureWindowsPath(own[name]).name)
    return found.get(name) == own[name] or (name == "digest" and not has_digests)


def other_model(path: Path) -> ShardError:
    return ShardError(
        f"{path} has other activations than the model now gives for the same tokens, so two models "
        f"would be mixed. A hook or an adapter may have changed. {_REMEDY}"
    )


def _other_texts(path: Path) -> ShardError:
    return ShardError(
        f"{path} was made from different texts, and would be mixed with these. {_REMEDY}"
    )
