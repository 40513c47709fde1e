"""The memory and time of `echoes`, for a large TopK dictionary."""

import time
from collections.abc import Iterator

import numpy as np

import vortex_rs as vx
from benches.harness import Result, extra_memory, sizes, times

SEQUENCES, LENGTH, LATENTS, ACTIVE, VOCABULARY = 1024, 1024, 65_536, 64, 50_000
BUDGET = 2e9


def run() -> Iterator[Result]:
    rng, shape = np.random.default_rng(0), (SEQUENCES, LENGTH, ACTIVE)
    odds = 1 / np.arange(1, VOCABULARY + 1)
    ids = rng.choice(VOCABULARY, shape[:2], p=odds / odds.sum())
    # Latents that ignore their token are the worst case, since most pairs of the two are distinct.
    values, which = rng.random(shape, np.float32), rng.integers(3, LATENTS, shape)
    which[:, :8, 0], which[ids > 5000, 1], which[ids == 7, 2] = 0, 1, 2

    def audit() -> None:
        found = vx.echoes(values, ids, indices=which, n_latents=LATENTS)
        assert np.flatnonzero(found.position > 0.1).tolist() == [0]
        assert np.flatnonzero(found.frequency > 0.1).tolist() == [1]
        assert np.flatnonzero(found.top_token_share > 0.5).tolist() == [2]

    start = time.perf_counter()
    extra = extra_memory(audit)
    middle = time.perf_counter()
    np.argsort(which, axis=None)
    end = time.perf_counter()

    inputs = values.nbytes + which.nbytes + ids.nbytes
    work = "`echoes` of 65,536 latents, 64 active, on a million tokens"
    yield sizes(f"{work}: its peak memory and its inputs / 2 GB", extra + inputs, BUDGET, at_most=1)
    yield sizes("the same without the inputs / 2 GB", extra, BUDGET)
    yield times("its time / one `argsort` of the indices", middle - start, end - middle)
