"""Token effects, and an atlas in a training loop."""

from collections.abc import Iterator

import numpy as np
import torch

import vortex_rs as vx
from benches.atlas import DIMS, LENGTH, SEQUENCES, corpus
from benches.harness import Result, extra_memory, race, sizes, times

SOME, ALL = vx.AtlasConfig(token_effects=1000), vx.AtlasConfig(token_effects="all")
BATCH = 4096


def run() -> Iterator[Result]:
    x, ids = corpus(rng := np.random.default_rng(0))
    counts, plain = np.bincount(ids.ravel()), vx.fit_atlas(x, ids)
    extra = extra_memory(lambda: vx.fit_atlas(x, ids, config=ALL))
    full = vx.fit_atlas(x, ids, config=ALL)
    # These activations are noise.
    np.testing.assert_allclose(full.variance_absorbed, full.noise_floor, rtol=0.01)

    def update(size: int) -> None:
        fitter = vx.AtlasFitter(ALL, counts)
        for start in range(0, SEQUENCES, size):
            fitter.update(x[start : start + size], ids[start : start + size])

    picked = torch.from_numpy(rng.permutation(ids.size)[:BATCH])
    rows = torch.from_numpy(x).view(-1, DIMS)[picked]
    their = {"token_ids": torch.from_numpy(ids).view(-1)[picked], "positions": picked % LENGTH}
    took = race(
        {
            "plain": lambda: vx.fit_atlas(x, ids),
            "some": lambda: vx.fit_atlas(x, ids, config=SOME),
            "all": lambda: vx.fit_atlas(x, ids, config=ALL),
            "at once": lambda: update(SEQUENCES),
            "by eights": lambda: update(8),
            "one by one": lambda: update(1),
            "transform": lambda: plain.transform(x, ids),
            "transform all": lambda: full.transform(x, ids),
            "batch": lambda: plain.transform(rows, **their),
            "batch all": lambda: full.transform(rows, **their),
            "clone": rows.clone,
        },
        rounds=9,
        burst=0.3,
    )
    yield times(
        "fit with 1,000 token effects / plain fit", took["some"], took["plain"], at_most=1.6
    )
    yield times("fit with all token effects / plain fit", took["all"], took["plain"], at_most=3.5)
    yield sizes(
        "its extra memory / the table of effects", extra, full.token_effects.nbytes, at_most=2.5
    )
    once = took["at once"]
    yield times(
        "256 updates of 1 sequence / 1 of all, all effects", took["one by one"], once, at_most=3
    )
    yield times("32 updates of 8 sequences / 1 of all, all effects", took["by eights"], once)
    yield times(
        "`transform` with all effects / without",
        took["transform all"],
        took["transform"],
        at_most=1.4,
    )
    yield times(
        "`transform` of 4,096 shuffled rows / cloning them", took["batch"], took["clone"], at_most=4
    )
    yield times("the same with all effects / cloning them", took["batch all"], took["clone"])
