"""What the kernels share: loads and stores, moves between tiles and steps, and activations.

A strided tensor is the tuple `(pointer, *strides)`. Indices are 64-bit. A tuple of strided tensors
ends in a field that is None: otherwise Triton 3.6 forgets, inside loops, which strides are 1.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def load(tensor: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor, live: tl.tensor) -> tl.tensor:
    """`tensor[i, j, k]` in its own dtype, and 0 where not `live` or if there is no tensor."""
    if tensor is None:
        values = tl.full(live.shape, 0.0, tl.float32)
    else:
        values = tl.load(tensor[0] + i * tensor[1] + j * tensor[2] + k * tensor[3], live, 0.0)
    return values


@triton.jit
def store(
    tensor: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor, values: tl.tensor, live: tl.tensor
) -> None:
    if tensor is not None:
        tl.store(tensor[0] + i * tensor[1] + j * tensor[2] + k * tensor[3], values, live)


@triton.jit
def per_channel(vector: tl.tuple, d: tl.tensor, live: tl.tensor) -> tl.tensor:
    if vector is None:
        values = tl.full(d.shape, 0.0, tl.float32)
    else:
        values = tl.load(vector[0] + d * vector[1], live, 0.0).to(tl.float32)
    return values


@triton.jit
def unstack(tile: tl.tensor) -> tl.tuple:
    """The columns of a (channels, steps) tile, of up to 16 steps."""
    parts = (tile,)
    for _ in tl.static_range(4):
        if parts[0].shape[1] > 1:
            evens, odds = (), ()
            for i in tl.static_range(len(parts)):
                even, odd = parts[i].reshape(tile.shape[0], parts[i].shape[1] // 2, 2).split()
                evens, odds = evens + (even,), odds + (odd,)
            parts = evens + odds
    return [part.reshape(tile.shape[0]) for part in parts]


@triton.jit
def stack(columns: tl.tuple) -> tl.tensor:
    """The inverse of `unstack`."""
    parts = [column[:, None] for column in columns]
    for _ in tl.static_range(4):
        if len(parts) > 1:
            joined = ()
            for i in tl.static_range(len(parts) // 2):
                pair = tl.join(parts[i], parts[i + len(parts) // 2])
                joined += (pair.reshape(pair.shape[0], 2 * pair.shape[1]),)
            parts = joined
    return parts[0]


@triton.jit
def decay(exponent: tl.tensor) -> tl.tensor:
    """2 to the power of `exponent`, for a factor that multiplies a state at every step.

    A GPU's exp2 is off by up to 2 units in the last place, and not evenly to both sides. A state
    collects that error once for each step that it remembers, so a decay near 1 comes from a series
    instead. On either side of the switch, the collected error stays under 2e-5.
    """
    series = tl.fma(tl.fma(exponent, LN_2 * LN_2 / 2, LN_2), exponent, 1.0)
    return tl.where(tl.abs(exponent) < 0.012, series, tl.exp2(exponent))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(e), for e = exp(−|x|).

    The polynomial gives log1p(e) / e on [0, 1] to 4e-8. It leaves the special-function units,
    which bound the scan, to the exps.
    """
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    p = ((0.00521883001 * e - 0.0294774549) * e + 0.0782410126) * e - 0.136716493
    p = (((p * e + 0.191149112) * e - 0.248472968) * e + 0.333201123) * e - 0.499995962
    return tl.maximum(x, 0.0) + e * (p * e + 1.0)


@triton.jit
def softplus_slope(y: tl.tensor) -> tl.tensor:
    """The derivative of softplus where its result is y: 1 − exp(−y), to 2e-6 of itself."""
    series = y * (((y * (-1 / 24) + 1 / 6) * y - 0.5) * y + 1.0)
    return tl.where(y < 0.1, series, 1.0 - tl.exp2(y * -LOG2_E))


@triton.jit
def slot(indices: tl.tuple, sequence: tl.tensor, batch: int, slots: int) -> tl.tensor:
    """The sequence's row in a pool of states. It is negative for padding.

    Sequences that share a row would race, so each of them gets a row past the pool.
    """
    row = sequence
    if indices is not None:
        row = tl.load(indices[0] + sequence * indices[1]).to(tl.int64)
        sharing, first = (row * 0).to(tl.float32), row * 0
        while first < batch:
            others = first + tl.arange(0, 128)
            rows = tl.load(indices[0] + others * indices[1], others < batch, -1).to(tl.int64)
            sharing += tl.sum(((rows == row) & (rows >= 0)).to(tl.float32), 0)
            first += 128
        row = tl.where(sharing > 1, slots, row)
    return row


@triton.jit
def unless_absent(y: tl.tensor, row: tl.tensor, slots: int) -> tl.tensor:
    """0 for padding. A row past the pool gives NaN, since raising would wait for the device."""
    return tl.where(row < 0, 0.0, tl.where(row < slots, y, float("nan")))
