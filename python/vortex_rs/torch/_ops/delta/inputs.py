"""The inputs, results and shape rules of the gated delta rule.

The axis `decays` has size 1 for a decay for each head, and `key_dim` for one for each channel.
"""

from typing import Annotated, NamedTuple

from torch import Tensor

from vortex_rs.torch._ops.framework.checks import state_dtype
from vortex_rs.torch._ops.framework.fields import BOOLS

MAX_DIM = 512


class DeltaInputs(NamedTuple):
    q: Annotated[Tensor, "batch length key_heads key_dim"]
    k: Annotated[Tensor, "batch length key_heads key_dim"]
    v: Annotated[Tensor, "batch length heads value_dim"]
    g: Annotated[Tensor | None, "batch length heads decays"] = None
    beta: Annotated[Tensor | None, "batch length heads"] = None
    initial_state: Annotated[Tensor | None, "batch heads key_dim value_dim"] = None
    reset: Annotated[Tensor | None, "batch length", BOOLS] = None
    mask: Annotated[Tensor | None, "batch length", BOOLS] = None
    scale: float = 1.0
    normalize_qk: bool = False


class DeltaResults(NamedTuple):
    y: Annotated[Tensor, "batch length heads value_dim"]
    final_state: Annotated[Tensor, "batch heads key_dim value_dim"]


class DeltaStepInputs(NamedTuple):
    q: Annotated[Tensor, "batch key_heads key_dim"]
    k: Annotated[Tensor, "batch key_heads key_dim"]
    v: Annotated[Tensor, "batch heads value_dim"]
    state: Annotated[Tensor, "batch heads key_dim value_dim"]
    g: Annotated[Tensor | None, "batch heads decays"] = None
    beta: Annotated[Tensor | None, "batch heads"] = None
    scale: float = 1.0
    normalize_qk: bool = False


class DeltaStepResults(NamedTuple):
    y: Annotated[Tensor, "batch heads value_dim"]
    state: Annotated[Tensor, "batch heads key_dim value_dim"]


def check(sizes: dict[str, int]) -> None:
    for name, axis in (("q", "key_dim"), ("v", "value_dim")):
        if not 1 <= sizes[axis] <= MAX_DIM:
            raise ValueError(f"{name} has {axis}={sizes[axis]}; expected 1 to {MAX_DIM}")
    heads, key_heads, key_dim = sizes["heads"], sizes["key_heads"], sizes["key_dim"]
    if heads != key_heads and not (0 < key_heads < heads and heads % key_heads == 0):
        raise ValueError(f"v has {heads} heads; expected a multiple of q's key_heads={key_heads}")
    if sizes.get("decays", 1) not in (1, key_dim):
        raise ValueError(
            f"g has {sizes['decays']} decays for each head; expected 1 or key_dim={key_dim}"
        )


def allocate(x: DeltaInputs) -> DeltaResults:
    batch, _, heads, value_dim = x.v.shape
    state = x.q.new_empty((batch, heads, x.q.shape[3], value_dim), dtype=state_dtype(x.q))
    return DeltaResults(x.q.new_empty(x.v.shape), state)


def allocate_step(x: DeltaStepInputs) -> DeltaStepResults:
    return DeltaStepResults(x.q.new_empty(x.v.shape), x.state)
