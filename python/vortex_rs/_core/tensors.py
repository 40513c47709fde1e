"""The check of a tensor's memory that the operators and `Atlas.to_torch` share.

Unlike the rest of `_core`, this file imports torch.
"""

import torch
from torch import Tensor

from vortex_rs._core.memory import check_storage

PLAIN = (Tensor, torch.nn.Parameter)


def check_memory(name: str, tensor: Tensor) -> None:
    """Raises if the tensor's storage is too small for its shape.

    A traced tensor or a subclass may have no memory of its own, so it is not checked here. The
    kernels check the real tensor that it stands for.
    """
    if not torch.compiler.is_compiling() and type(tensor) in PLAIN:
        try:
            check_storage(name, tensor)
        except RuntimeError:
            # A wrapper of `torch.func` has no storage. Looking for one first would slow every call.
            check_storage(name, torch.func.debug_unwrap(tensor))
