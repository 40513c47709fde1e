"""Mamba-2's scan by blocks of steps, in plain torch: mamba_ssm's `ssd_minimal`, and its references
for the three stages. None of them calls a kernel, so they can be used to check one.

In the stages, `dt` and `dA_cumsum` are (batch, heads, blocks, steps of a block). The second is the
sum of the log decays from the block's start.
"""

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core import checks
from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.torch._ops import check_tensors


def segsum(x: Tensor) -> Tensor:
    """Entry [..., i, j] is the sum of `x[..., j + 1 : i + 1]`, and −inf above the diagonal."""
    steps = torch.arange(x.shape[-1], device=x.device)
    sums = torch.where(steps[:, None] > steps, x[..., None], 0).cumsum(-2)
    return torch.where(steps[:, None] >= steps, sums, -torch.inf)


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`S = exp(A) · S + X ⊗ B` and `y = S · C`. Returns y and the last state.

    Args:
        X: (batch, length, heads, head_dim).
        A: (batch, length, heads).
        B, C: (batch, length, groups, n).
        block_len: The steps that are taken together. It need not divide the length.
        initial_states: (batch, 1, heads, head_dim, n).
    """
    check_tensors({"X": X, "A": A, "B": B, "C": C}, initial_states=initial_states)
    expect_axes("X", X, "batch length heads head_dim")
    expect_axes("B", B, "batch length groups n")
    (batch, length, heads, head_dim), n = X.shape, B.shape[3]
    expect_shape("A", A, "batch length heads", batch, length, heads)
    for name, matrix in (("B", B), ("C", C)):
        expect_shape(name, matrix, "batch length groups n", batch, length, B.shape[2], n)
    shape = batch, 1, heads, head_dim, n
    expect_shape("initial_states", initial_states, "batch 1 heads head_dim n", *shape)
    size = checks.integer("block_len", block_len, 1)

    state, ys = (X.new_zeros(shape) if initial_states is None else initial_states)[:, 0], []
    series = X, A, _by_head(B, heads), _by_head(C, heads)
    for x, a, b, c in zip(*(each.transpose(1, 2).split(size, 2) for each in series), strict=True):
        # The state enters as one more step, before the block's first.
        decays = segsum(functional.pad(a, (1, 0))).exp()
        ys.append((c @ b.mT * decays[..., 1:, 1:]) @ x + c @ state.mT * decays[..., 1:, :1])
        state = decays[..., -1:, :1] * state + (x.mT * decays[..., -1:, 1:]) @ b
    return torch.cat(ys, 2).transpose(1, 2), state


def chunk_state_ref(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    """What each block adds to the state: (batch, blocks, heads, head_dim, n)."""
    weights = ((dA_cumsum[..., -1:] - dA_cumsum).exp() * dt).to(x.dtype)
    added = (_in_blocks(x, dt).mT * weights[..., None, :]) @ _in_blocks(B.to(x.dtype), dt)
    return added.transpose(1, 2)


def state_passing_ref(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The state before each block, like `states`, and the state after the last.

    Args:
        states: (batch, blocks, heads, dim): what each block adds.
        dA_chunk_cumsum: (batch, heads, blocks): each block's log decay.
    """
    found = [torch.zeros_like(states[:, 0]) if initial_states is None else initial_states]
    for added, log_decay in zip(states.unbind(1), dA_chunk_cumsum.unbind(2), strict=True):
        found.append(log_decay.exp()[..., None].to(added.dtype) * found[-1] + added)
    return torch.stack(found[:-1], 1), found[-1]


def chunk_scan_ref(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    """y, like `x`, from the state before each block, (batch, blocks, heads, head_dim, n)."""
    b, c = (_in_blocks(each.to(x.dtype), dt) for each in (B, C))
    decays = segsum(dA_cumsum.diff(prepend=dA_cumsum[..., :1])).exp()
    y = (c @ b.mT * decays * dt[..., None, :]).to(x.dtype) @ _in_blocks(x, dt)
    y = y + c @ prev_states.transpose(1, 2).mT.to(x.dtype) * dA_cumsum.exp()[..., None]
    y = y.flatten(2, 3).transpose(1, 2)[:, : x.shape[1]]
    y = y if D is None else y + x * D.view(x.shape[2], -1)
    return y if z is None else y * functional.silu(z)


def _by_head(groups: Tensor, heads: int) -> Tensor:
    if heads % groups.shape[2]:
        raise ValueError(f"B has {groups.shape[2]} groups, which do not divide heads={heads}")
    return groups.repeat_interleave(heads // groups.shape[2], 2)


def _in_blocks(series: Tensor, dt: Tensor) -> Tensor:
    """(batch, length, groups, width) as (batch, heads, blocks, steps, width), padded with zeros."""
    _, heads, blocks, steps = dt.shape
    series = _by_head(series, heads).transpose(1, 2)
    padded = functional.pad(series, (0, 0, 0, blocks * steps - series.shape[2]))
    return torch.unflatten(padded, 2, (blocks, steps))
