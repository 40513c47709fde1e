"""One step of decoding, in place and in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vortex_rs.torch._backends.triton import launch as device
from vortex_rs.torch._backends.triton import tiles
from vortex_rs.torch._backends.triton.launch import strided
from vortex_rs.torch._ops.framework.slots import count_slots
from vortex_rs.torch._ops.scan.inputs import ScanStepInputs
from vortex_rs.torch._ops.scan.triton.sequence import FORWARD_STATES

_CHANNELS = 32
# In the forward pass the compiler fuses the state's product, and the interpreter nothing. Here the
# compiler would fuse the other product, so a step has to say which to keep the same bits.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Inputs(NamedTuple):
    # Strided, or None if absent. D and dt_bias have a first axis of size 1.
    x: tl.tuple
    state: tl.tuple
    dt: tl.tuple
    A: tl.tuple
    B: tl.tuple
    C: tl.tuple
    D: tl.tuple
    z: tl.tuple
    dt_bias: tl.tuple
    indices: tl.tuple
    end: object = None


def step(x: ScanStepInputs, y: Tensor) -> None:
    (batch, heads, dim), n = x.x.shape, x.A.shape[2]
    D, dt_bias = (None if each is None else each[None] for each in (x.D, x.dt_bias))
    tensors = (x.x, x.state, x.dt, x.A, x.B, x.C, D, x.z, dt_bias, x.state_batch_indices)
    device.launch(
        advance,
        batch * heads * triton.cdiv(dim, _CHANNELS),
        x.x.device,
        Inputs(*map(strided, tensors)),
        strided(y),
        batch,
        count_slots(x.state, "state_batch_indices", x.state_batch_indices),
        heads,
        dim,
        n,
        heads * dim // x.B.shape[1],
        heads * dim // x.C.shape[1],
        SOFTPLUS=x.dt_softplus,
        STATES=min(triton.next_power_of_2(n), FORWARD_STATES),
        D=_CHANNELS,
        num_warps=4,
    )


@triton.jit(do_not_specialize=["batch", "slots", "heads"])
def advance(
    x: Inputs,
    y: tl.tuple,
    batch: int,
    slots: int,
    heads: int,
    dim: int,
    n: int,
    per_b: int,
    per_c: int,
    SOFTPLUS: tl.constexpr,
    STATES: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """y is added up a slice of states at a time, in the order of the forward pass."""
    task, blocks = tl.program_id(0).to(tl.int64), (dim + D - 1) // D
    sequence, head = task // blocks // heads, task // blocks % heads
    d = task % blocks * D + tl.arange(0, D)[None, :]
    slot = tiles.slot(x.indices, sequence, batch, slots)
    # Triton's interpreter cannot broadcast the result of comparing two scalars.
    row = slot + d * 0
    live = (d < dim) & (row >= 0) & (row < slots)

    u = tiles.load(x.x, sequence, head, d, live).to(tl.float32)
    z = tiles.load(x.z, sequence, head, d, live).to(tl.float32)
    skip = tiles.load(x.D, 0, head, d, live).to(tl.float32)
    dt = tiles.load(x.dt, sequence, head, d, live).to(tl.float32)
    dt += tiles.load(x.dt_bias, 0, head, d, live).to(tl.float32)
    if SOFTPLUS:
        dt = tiles.softplus(dt)

    state = (x.state[0] + slot * x.state[1],) + x.state[2:]
    total, first = tl.full(d.shape, 0.0, tl.float32), task * 0
    while first < n:
        k = first + tl.arange(0, STATES)[:, None]
        both = live & (k < n)
        a = tiles.load(x.A, head, d, k, both).to(tl.float32) * tiles.LOG2_E
        b = tiles.load(x.B, sequence, (head * dim + d) // per_b, k, both).to(tl.float32)
        c = tiles.load(x.C, sequence, (head * dim + d) // per_c, k, both).to(tl.float32)
        h = tiles.load(state, head, d, k, both).to(tl.float32)
        decay, added = tiles.decay(dt * a), b * (dt * u)
        h = decay * h + added if _INTERPRETED else tl.fma(decay, h, added)
        # Several threads may have loaded one value, and only one of them stores it.
        tl.debug_barrier()
        tiles.store(state, head, d, k, h, both)
        out = tl.sum(tl.where(both, c * h, 0.0), 0)[None, :]
        if x.D is not None:
            out += tl.where(first + d * 0 == 0, skip * u, 0.0)
        if x.z is not None:
            out *= z * tiles.sigmoid(z)
        total += out
        first += STATES
    tiles.store(y, sequence, head, d, tiles.unless_absent(total, row, slots), d < dim)
