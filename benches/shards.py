"""Fitting and cleaning safetensors shards. It needs about 21 GB in the temporary folder."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from benches.harness import Result, race, sizes, status_bytes, times
from vortex_rs import shards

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


def private_memory(*words: object) -> int:
    """The peak anonymous memory of the command, sampled every 5 ms."""
    command = [sys.executable, "-m", "vortex_rs", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, status_bytes("RssAnon", process.pid))
        time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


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
