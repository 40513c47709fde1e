"""Mamba-3's recurrence in its single-input form, on Mamba-2's scan.

For each head, with q and k rotated by an angle that adds up over the steps:

    S = α · (S + (1 − λ) · dt · v′ ⊗ k′) + λ · dt · v ⊗ k        y = S · q

Here α is the step's decay, λ its place in the trapezoid rule, and v′ and k′ belong to the step
before. Let P be the state without the last term. P takes each v ⊗ k once, one step late, with both
of its weights. So P is a plain scan, and the last term is added to y directly. Weighting each input
at its own step would make y depend on the next step, up to rounding.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._documents import SequenceMasks, document_bounds, last_real, sequence_masks
from vortex_rs.mamba._rotary import rotate
from vortex_rs.torch import ssd_scan
from vortex_rs.torch._ops import check_tensors, state_dtype, unmasked

# The scan weights each input by its step's log decay, so the input is first divided by that. A log
# decay nearer to 0 than this is rounded to it, which keeps the quotient's gradient finite.
_LEAST_LOG_DECAY = 1e-12


class Series(NamedTuple):
    """The inputs. Each starts with the axes (batch, length, heads)."""

    # q and k end in (n,), v in (head_dim,), and the rates in (angles,). Heads may share rates.
    q: Tensor
    k: Tensor
    v: Tensor
    rates: Tensor
    log_decay: Tensor
    dt: Tensor
    # λ before its sigmoid.
    trap: Tensor


class States(NamedTuple):
    """Each starts with (batch, heads). They end in (angles,), (head_dim, n), (n,), (head_dim,)."""

    angle: Tensor
    ssm: Tensor
    k: Tensor
    v: Tensor


def scan(
    series: Series, D: Tensor | None, z: Tensor | None, masks: SequenceMasks, first: States | None
) -> tuple[Tensor, States]:
    """y and the last states, in float32 or wider."""
    wide = state_dtype(series.v)
    x = Series(*(unmasked(each.to(wide), masks.mask) for each in series))
    if first is None:
        shapes = x.rates.shape[3:], (x.v.shape[3], x.k.shape[3]), x.k.shape[3:], x.v.shape[3:]
        first = States(*(x.v.new_zeros(len(x.v), x.v.shape[2], *shape) for shape in shapes))
    angles = _angles(x, masks.reset, first.angle).to(wide)
    cos, sin = angles[:, 1:].cos(), angles[:, 1:].sin()
    q, k = (rotate(each, cos, sin, interleaved=True) for each in (x.q, x.k))

    share = x.trap.sigmoid()
    own = share * x.dt
    # Entry t of each is that of the real step before t, and one more entry follows the last step.
    earlier = [
        _delayed(each, before.to(wide), masks.mask)
        for each, before in ((k, first.k), (x.v, first.v), (own, own.new_zeros(first.k.shape[:2])))
    ]
    old_k, old_v, old_own = (each[:, :-1] for each in earlier)
    log_decay = torch.where(x.log_decay.abs() < _LEAST_LOG_DECAY, -_LEAST_LOG_DECAY, x.log_decay)
    weight = (old_own + (1 - share) * x.dt) * x.log_decay.exp()
    drive = old_v * (weight / -log_decay)[..., None]
    if masks.reset is not None:
        drive, old_k = unmasked(drive, ~masks.reset), unmasked(old_k, ~masks.reset)
    y, state = ssd_scan(
        drive,
        -log_decay,
        x.v.new_full(x.v.shape[2:3], -1),
        old_k,
        q,
        dt_limit=(-math.inf, math.inf),
        initial_state=first.ssm,
        reset=masks.reset,
        mask=masks.mask,
    )
    direct = own * (q * k).sum(-1)
    y = torch.addcmul(y, (direct if D is None else direct + D.to(wide))[..., None], x.v)
    if z is not None:
        y = y * functional.silu(unmasked(z.to(wide), masks.mask))
    last_k, last_v, last_own = (each[:, -1] for each in earlier)
    state = torch.addcmul(state, (last_own[..., None] * last_v)[..., None], last_k[:, :, None])
    return y, States(angles[:, -1], state, last_k, last_v)


def _angles(x: Series, reset: Tensor | None, first: Tensor) -> Tensor:
    """The angle before the first step and after each, within one turn.

    A long sum would lose digits in float32. It skips what is not finite, which then spoils only its
    own document.
    """
    exact = x.dt.dtype if x.dt.is_mps else torch.float64
    turns = torch.cat([first[:, None], x.rates.tanh() * (math.pi * x.dt)[..., None]], 1)
    finite = torch.where(turns.isfinite(), turns, 0)
    total = finite.cumsum(1, dtype=exact)
    if reset is not None:
        start = last_real(functional.pad(reset, (1, 0)))[..., None, None].expand_as(total)
        total = total - torch.where(start > 0, total.gather(1, (start - 1).clamp(min=0)), 0)
    return total.remainder(2 * math.pi) + (turns - finite).detach()


def _delayed(series: Tensor, first: Tensor, mask: Tensor | None) -> Tensor:
    joined = torch.cat([first[:, None], series], 1)
    if mask is None:
        return joined
    steps = last_real(functional.pad(mask, (1, 0), value=True))
    return joined[torch.arange(len(joined), device=mask.device)[:, None], steps]


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`mamba_ssm`'s function of this name. It does not round its inputs to bfloat16.

    Args:
        Q, K: (batch, length, groups, n). `Q_bias` and `K_bias`, (heads, n), are added to them.
        V, Z: (batch, length, heads, head_dim).
        ADT, DT, Trap: (batch, heads, length): the log decay, the step size, and λ before its
            sigmoid. The gradient of `ADT` loses digits where `ADT / DT` is near 0.
        Angles: (batch, length, heads, angles): the rates of rotation, before their tanh.
        D: (heads,).
        Input_States: The angles, the state, and the last k and v, for each sequence.
        cu_seqlens: Where each document of a batch of one starts, and the last one ends. Each
            document is then a sequence with states of its own.

    Returns:
        y, like `V`, followed by the four last states if `return_final_states`.
    """
    required = {"V": V, "Q": Q, "K": K, "ADT": ADT, "DT": DT, "Trap": Trap, "Angles": Angles}
    check_tensors(required | {"Q_bias": Q_bias, "K_bias": K_bias}, D=D, Z=Z)
    for name, axes in (("V", "heads head_dim"), ("Q", "groups n"), ("Angles", "heads angles")):
        expect_axes(name, required[name], f"batch length {axes}")
    (batch, length, heads, head_dim), (groups, n), count = V.shape, Q.shape[2:], Angles.shape[3]
    if not groups or heads % groups or 2 * count > n:
        raise ValueError(
            f"Q has {groups} groups of n={n}; expected a divisor of heads={heads}, "
            f"and two channels for each of {count} angles"
        )
    for name, each, bias in (("Q", Q, Q_bias), ("K", K, K_bias)):
        expect_shape(name, each, "batch length groups n", batch, length, groups, n)
        expect_shape(f"{name}_bias", bias, "heads n", heads, n)
    for name in ("ADT", "DT", "Trap"):
        expect_shape(name, required[name], "batch heads length", batch, heads, length)
    expect_shape("Angles", Angles, "batch length heads angles", batch, length, heads, count)
    expect_shape("Z", Z, "batch length heads head_dim", *V.shape)
    expect_shape("D", D, "heads", heads)
    bounds = None if cu_seqlens is None else document_bounds(cu_seqlens, V)
    first = None if Input_States is None or Input_States[0] is None else States(*Input_States)
    if first is not None:
        check_states(first, batch if bounds is None else len(bounds) - 1, heads, head_dim, n, count)

    series = Series(by_head(Q, Q_bias), by_head(K, K_bias), V, Angles, ADT.mT, DT.mT, Trap.mT)
    if bounds is None or (first is None and not return_final_states):
        y, last = scan(series, D, Z, sequence_masks(None, V, cu_seqlens), first)
    else:
        y, last = scan_documents(series, D, Z, SequenceMasks(), first, bounds)
    return (y.to(V.dtype), *last) if return_final_states else y.to(V.dtype)


def by_head(groups: Tensor, bias: Tensor) -> Tensor:
    """Adds each head's bias, (heads, n), to its group's values, (batch, length, groups, n)."""
    by_group = torch.unflatten(bias.to(state_dtype(groups)), 0, (groups.shape[2], -1))
    return (groups[:, :, :, None] + by_group).flatten(2, 3)


def check_states(states: States, batch: int, heads: int, head_dim: int, n: int, count: int) -> None:
    named = {f"{name}_state": each for name, each in states._asdict().items()}
    check_tensors(named)
    ends = {"angles": (count,), "head_dim n": (head_dim, n), "n": (n,), "head_dim": (head_dim,)}
    for (name, state), (axes, sizes) in zip(named.items(), ends.items(), strict=True):
        expect_shape(name, state, f"batch heads {axes}", batch, heads, *sizes)


def scan_documents(
    series: Series,
    D: Tensor | None,
    z: Tensor | None,
    masks: SequenceMasks,
    first: States | None,
    bounds: list[int],
) -> tuple[Tensor, States]:
    """`scan` of one row, in which each document has its own row of the states."""
    ys, lasts = [], []
    for row, steps in enumerate(itertools.starmap(slice, itertools.pairwise([*bounds, None]))):
        # Steps after the last document have no states.
        has_states = first is not None and row < len(bounds) - 1
        own = States(*(each[row, None] for each in first or ())) if has_states else None
        part = Series(*(each[:, steps] for each in series))
        y, last = scan(part, D, None if z is None else z[:, steps], masks.at(steps), own)
        ys.append(y)
        lasts.append(last)
    return torch.cat(ys, 1), States(*map(torch.cat, zip(*lasts[:-1], strict=True)))
