"""The memory of a fit on Dask workers, against the number of shards."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from benches.harness import Result, private_memory, sizes

SEQUENCES, LENGTH, DIMS, VOCABULARY = 4, 128, 64, 256_000


def measure(effects: str, distinct: int) -> Result:
    """After this many shards, the token ids repeat."""
    rng = np.random.default_rng(0)
    ids = VOCABULARY - 1 - rng.zipf(1.2, (distinct, SEQUENCES, LENGTH)) % VOCABULARY
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.safetensors") for index in range(1000)]
        for index, path in enumerate(paths):
            x = rng.standard_normal((SEQUENCES, LENGTH, DIMS), np.float32)
            safetensors.numpy.save_file({"x": x, "token_ids": ids[index % distinct]}, path)
        flags = ("--workers=2", f"--token-effects={effects}", "--out", Path(folder, "atlas"))
        many, few = (private_memory("fit", *paths[:count], *flags) for count in (1000, 100))
    work = f"Dask's memory, 1,000 / 100 shards, {effects} token effects"
    return sizes(work, many, few, at_most=1.3)


def run() -> Iterator[Result]:
    yield measure("0", 1000)
    yield measure("1000", 1000)
    # Each new token would make the atlas itself larger.
    yield measure("all", 100)
