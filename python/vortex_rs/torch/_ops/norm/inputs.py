"""The norm's inputs, results and shape rules. Each group of each row is normalised by itself."""

from typing import Annotated, NamedTuple

from torch import Tensor

from vortex_rs.torch._ops.framework.checks import state_dtype


class NormInputs(NamedTuple):
    x: Annotated[Tensor, "batch groups size"]
    weight: Annotated[Tensor, "groups size"]
    z: Annotated[Tensor | None, "batch groups size"] = None
    eps: float = 1e-6
    norm_before_gate: bool = False


class NormResults(NamedTuple):
    y: Annotated[Tensor, "batch groups size"]
    # One over the root mean square.
    scale: Annotated[Tensor, "batch groups"]


def check(sizes: dict[str, int]) -> None:
    if sizes["size"] == 0:
        raise ValueError("x has groups of size 0, which have no mean")


def allocate(x: NormInputs) -> NormResults:
    shape = x.x.shape
    return NormResults(x.x.new_empty(shape), x.x.new_empty(shape[:2], dtype=state_dtype(x.x)))
