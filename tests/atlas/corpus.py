"""Small activations with a planted signal, and the plain NumPy answers for them."""

import numpy as np

import vortex_rs as vx

# Two harmonics over 48 positions are well conditioned, so lstsq is an exact reference.
TAME = vx.AtlasConfig(positional_harmonics=2, rope_base=30.0, sink_positions=0)


def zipf(rng, count, exponent=1.3):
    """Devroye's rejection method. Fixtures need the same draws from every release of NumPy, and
    those of `rng.zipf` differ between them."""
    tail = exponent - 1
    draws, least = [], 2.0 ** (-63 * tail)
    while len(draws) < count:
        u, v = rng.random(), rng.random()
        k = int((u * least + (1 - u)) ** (-1 / tail))
        ratio = (1 + 1 / k) ** tail
        if k < 2**63 and v * k * (ratio - 1) / (2**tail - 1) <= ratio / 2**tail:
            draws.append(k)
    return np.array(draws, np.int64)


def corpus(sequences=12, length=48, dims=19, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    ids = zipf(rng, sequences * length).reshape(sequences, length) % 200
    z = design(ids, TAME)
    x = z @ rng.normal(size=(z.shape[1], dims)) + rng.normal(size=(len(z), dims))
    return x.reshape(sequences, length, dims).astype(dtype), ids


def chat(sequences=64, length=48, dims=19, prompts=((12, 1.0),)):
    """`corpus` with a start token and then prompts, each given by its length and its share of the
    sequences. Also returns which rows are those of a prompt."""
    x, _ = corpus(sequences, length, dims)
    rng = np.random.default_rng(1)
    ids, is_prefix = rng.integers(0, 200, (sequences, length)), np.zeros((sequences, length), bool)
    x[:, 0], ids[:, 0] = rng.normal(size=dims), 200
    order = iter(rng.permutation(sequences))
    for number, (size, share) in enumerate(prompts):
        own = np.fromiter(order, int, round(share * sequences))
        x[own, 1 : size + 1] = 3 * rng.normal(size=(size, dims))
        ids[own, 1 : size + 1] = 201 + 300 * number + rng.integers(0, 300, size)
        is_prefix[own, 1 : size + 1] = True
    return x, ids, is_prefix


def positions_of(ids):
    return np.tile(np.arange(ids.shape[1]), len(ids))


def log_frequency_of(ids):
    return np.log(np.bincount(ids.ravel())[ids.ravel()] / ids.size)


def design(ids, config):
    p, f = positions_of(ids), log_frequency_of(ids)
    s, harmonics = (f - f.mean()) / f.std(), config.positional_harmonics
    angles = [p * config.rope_base ** (-k / harmonics) for k in range(harmonics)]
    waves = [wave(angle) for angle in angles for wave in (np.cos, np.sin)]
    powers = [s ** (k + 1) for k in range(config.token_frequency_degree)]
    return np.column_stack([np.ones(ids.size), *waves, *powers])


def rows(x):
    return np.asarray(x, np.float64).reshape(-1, x.shape[-1])


def svd_residual(x, z, rcond=None):
    return rows(x) - z @ np.linalg.lstsq(z, rows(x), rcond=rcond)[0]


def share(x, residual):
    return 1 - np.square(rows(residual)).sum() / np.square(rows(x) - rows(x).mean(0)).sum()


def assert_same_atlas(a, b, tolerance=1e-9):
    assert (a.rank, a.n_rows, a.sink_positions) == (b.rank, b.n_rows, b.sink_positions)
    for field in ("coefficients", "variance_absorbed", "per_dim_absorbed", "sink_share"):
        np.testing.assert_allclose(getattr(a, field), getattr(b, field), tolerance, tolerance)
    assert np.array_equal(a.effect_token_ids, b.effect_token_ids)
    np.testing.assert_allclose(a.token_effects, b.token_effects, tolerance, tolerance)
