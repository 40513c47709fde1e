"""Checks of a tensor's values that also work while torch traces or compiles."""

import torch
from torch import Tensor

from vortex_rs.torch._ops.framework.modes import is_transformed


def is_symbolic(tensor: Tensor) -> bool:
    """Whether Python cannot branch on this tensor's values."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or torch.compiler.is_compiling() or tensor.is_meta:
        return True
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def may_be_true(condition: Tensor) -> bool:
    """Whether any element is true, in any sample of a `vmap`. True for a symbolic tensor."""
    return is_symbolic(condition) or bool(torch.func.debug_unwrap(condition).any())


def require(condition: Tensor | bool, message: str) -> None:
    """Raises unless every element is true. A compiled program checks when it runs."""
    if isinstance(condition, Tensor) and is_symbolic(condition):
        torch._assert_async(condition.all(), message)
    elif may_be_true(~condition) if isinstance(condition, Tensor) else not condition:
        raise ValueError(message)


def refuse_repeats(name: str, indices: Tensor | None) -> None:
    """Raises if two sequences share a state index, since one update would be lost.

    On a GPU this would wait for the device, so there the kernels check.
    """
    if indices is None or not indices.is_cpu:
        return
    message = (
        f"{name} has an index more than once, so one update would be lost; "
        "give each sequence its own state, and mark padding with -1"
    )
    if is_symbolic(indices) or is_transformed([indices]):
        ordered = indices.sort().values
        require((ordered.diff() > 0) | (ordered[1:] < 0), message)
    else:
        # This runs for every token, and a set is several times quicker than torch's operators.
        real = [index for index in indices.tolist() if index >= 0]
        require(len(set(real)) == len(real), message)
