"""Fitting and cleaning safetensors shards. It needs about 21 GB in the temporary folder."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

from benches.harness import Result, private_memory, race, sizes, times
from vortex_rs import shards
from vortex_rs.shards._formats.safetensors import SafetensorsFile

LENGTH, DIMS = 1024, 768
# 0.25 GB
SEQUENCES = 80


def write(folder: Path, files: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SEQUENCES, LENGTH, DIMS), np.float32)
    whole = np.memmap(folder / "scratch", x.dtype, "w+", shape=(repeats, *x.shape))
    whole[:] = x
    for index in range(files):
        ids = (rng.zipf(1.2, (repeats * SEQUENCES, LENGTH)) % 50_000).astype(np.int32)
        arrays = {"x": whole.reshape(-1, LENGTH, DIMS), "token_ids": ids}
        safetensors.numpy.save_file(arrays, folder / f"{index}.safetensors")
    (folder / "scratch").unlink()


def read(folder: Path) -> None:
    """The cheapest way to read them: into one small buffer, over and over."""
    buffer = bytearray(1 << 20)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def fit_from_copies(folder: Path) -> None:
    """What a fit would cost if it read each piece, and so could not die of SIGBUS."""
    mapped, buffer = SafetensorsFile.read, np.empty(1 << 28, np.uint8)

    def copied(self: SafetensorsFile, name: str, part: slice) -> np.ndarray:
        like = mapped(self, name, part)
        if name != "x":
            return like
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._offsets[name] + part.start * like.strides[0])
            file.readinto(buffer[: like.nbytes])
        return buffer[: like.nbytes].view(like.dtype).reshape(like.shape)

    with mock.patch.object(SafetensorsFile, "read", copied):
        shards.fit(folder)


def measure(name: str, files: int, repeats: int) -> tuple[float, list[Result]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, atlas = Path(temporary), Path(temporary, "atlas")
        write(folder, files, repeats)
        took = race({"fit": lambda: shards.fit(folder), "read": lambda: read(folder)}, 3)
        peak = max(
            private_memory("fit", folder, "--out", atlas),
            private_memory("apply", atlas, folder, "--out", folder / "clean"),
        )
        shutil.rmtree(folder / "clean")
    return took["fit"], [
        times(f"`fit` / reading the files, {name}", took["fit"], took["read"], at_most=2),
        sizes(f"private memory / 500 MB, {name}", peak, 500e6, at_most=1),
    ]


def run() -> Iterator[Result]:
    seconds = []
    for corpus in (("1 GB", 4, 1), ("10 GB", 40, 1), ("10 GB in one shard", 1, 40)):
        took, results = measure(*corpus)
        seconds.append(took)
        yield from results
    yield times("`fit`, 10 GB / 1 GB", seconds[1], seconds[0])
    with tempfile.TemporaryDirectory() as temporary:
        write(folder := Path(temporary), 4, 1)
        took = race(
            {
                "read": lambda: fit_from_copies(folder),
                "map": lambda: shards.fit(folder),
                "every row": lambda: shards.fit(folder, max_norm=None),
            }
        )
    yield times("`fit` / with `max_norm=None`, 1 GB", took["map"], took["every row"], at_most=1.15)
    yield times("`fit` from pieces that are read / mapped, 1 GB", took["read"], took["map"])
