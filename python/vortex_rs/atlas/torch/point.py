"""The module that `Atlas.attach` adds to a model."""

import copy
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from vortex_rs.atlas.torch.hooks import Handle

# The attributes in which a module holds its hooks. With "_global" before them, they are the names
# of torch's hooks on every module.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class AttachedPoint(nn.Module):
    """A hook point, whose output is a layer's cleaned activations. `Atlas.attach` makes it.

    A forward hook gets the arguments `(clean, keep)` and the output `clean`. `clean` is
    (batch, length, dims), and is 0 where `keep`, which is (batch, length), is False.

    Attributes:
        name: This module's name in the model that `attach` was given.
    """

    def __init__(self) -> None:
        super().__init__()
        self.name = ""
        # All that `remove` must take out of the model.
        self._handles: list[Handle] = []

    def forward(self, clean: Tensor, keep: Tensor | None = None) -> Tensor:
        """Returns `clean` as it is."""
        return clean

    def remove(self) -> None:
        """Takes this point out of the model. Calling it again does nothing."""
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a model with the hook point {self.name!r} cannot be pickled. Remove the point first, "
            "or use state_dict or save_pretrained, and save the atlas with atlas.save"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def is_hooked(point: AttachedPoint) -> bool:
    """Whether anything would see a call of the point. Some tools replace `forward` to hook it."""
    return "forward" in vars(point) or any(
        getattr(point, name) or getattr(torch_module, f"_global{name}") for name in _HOOKS
    )
