"""Parses the declaration of an operator's inputs or results, which is a `NamedTuple`:

    class Inputs(NamedTuple):
        x: Annotated[Tensor, "batch length dim"]
        mask: Annotated[Tensor | None, "batch length", BOOLS] = None
        silu: bool = False

Tensors come first, and hold floats unless a set of dtypes is given. Axes with the same name must
have the same size. The other fields are options: bool, int, float or str.
"""

import typing
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs._core.memory import check_storage
from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.torch._ops.framework.checks import FLOATS

BOOLS = frozenset({torch.bool})


class Field(NamedTuple):
    name: str
    axes: tuple[str, ...]
    is_optional: bool
    dtypes: frozenset[torch.dtype] = FLOATS


class Fields:
    def __init__(self, declared: Any) -> None:
        self.type = declared
        self.tensors: list[Field] = []
        self.options: dict[str, type] = {}
        for name, hint in typing.get_type_hints(declared, include_extras=True).items():
            if typing.get_origin(hint) is typing.Annotated:
                kind, axes, *dtypes = typing.get_args(hint)
                self.tensors.append(Field(name, tuple(axes.split()), kind is not Tensor, *dtypes))
            else:
                self.options[name] = hint
        self.floats = [field for field in self.tensors if field.dtypes is FLOATS]

    def schema(self, written: tuple[str, ...] = ()) -> str:
        """As the parameters of a torch operator that updates the `written` tensors in place."""
        aliases = {
            name: f"({letter}!)" for name, letter in zip(written, ascii_lowercase, strict=False)
        }
        tensors = (
            f"Tensor{aliases.get(field.name, '')}{'?' * field.is_optional} {field.name}"
            for field in self.tensors
        )
        options = (f"{kind.__name__} {name}" for name, kind in self.options.items())
        return ", ".join([*tensors, *options])

    def present(self, values: tuple[Any, ...]) -> list[Tensor]:
        return [tensor for tensor in values[: len(self.tensors)] if tensor is not None]

    def check(
        self, values: tuple[Any, ...], sizes: dict[str, int], device: torch.device, prefix: str = ""
    ) -> None:
        """Checks real tensors against the declaration, and records their axes in `sizes`."""
        for field, tensor in zip(self.tensors, values, strict=False):
            if tensor is None:
                continue
            name, axes, shape = prefix + field.name, field.axes, tensor.shape
            if tensor.dtype not in field.dtypes or tensor.device != device:
                raise TypeError(f"{name} is {tensor.dtype} on {tensor.device}, and cannot be used")
            if len(shape) != len(axes):
                expect_axes(name, tensor, " ".join(axes))
            if shape != (expected := tuple(map(sizes.setdefault, axes, shape))):
                expect_shape(name, tensor, " ".join(axes), *expected)
            check_storage(name, tensor)
