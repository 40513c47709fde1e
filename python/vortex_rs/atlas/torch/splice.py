"""Runs a function on a layer's cleaned activations: a hook point with one hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs.atlas._model import Model
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch.attach import Target
from vortex_rs.atlas.torch.eager import FORCE_EAGER

Edit = Callable[[Tensor], Tensor]


def splice(
    atlas: Model,
    provenance: Provenance,
    model: Any,
    edit: Edit,
    layer: int | str | None,
    beyond: str,
    check_origin: bool,
) -> AbstractContextManager[None]:
    """Checks the arguments now, and returns a context that adds the hooks when it is entered."""
    if not callable(edit):
        raise TypeError(f"edit is a {type(edit).__name__}; expected a function or a module")
    return _spliced(Target(atlas, provenance, model, layer, beyond, check_origin), edit)


@contextmanager
def _spliced(target: Target, edit: Edit) -> Iterator[None]:
    # The point gets no name in the model, so it cannot clash with another at the same layer.
    with FORCE_EAGER, target.connect() as point:
        point.name = "splice"
        point.register_forward_hook(partial(_edit_kept_rows, edit))
        yield


def _edit_kept_rows(edit: Edit, _: nn.Module, args: tuple[Any, ...], clean: Tensor) -> Tensor:
    where = args[1].nonzero(as_tuple=True)
    if not len(where[0]):
        return clean
    rows = clean[where]
    shape, edited = tuple(rows.shape), edit(rows)
    if not isinstance(edited, Tensor):
        raise TypeError(f"edit returned a {type(edited).__name__}; expected a tensor")
    if edited.shape != shape:
        raise ValueError(f"edit returned shape {tuple(edited.shape)}; expected {shape}")
    # A float32 edit in a half-precision model is rounded once, after ν is added.
    wide = torch.promote_types(clean.dtype, edited.dtype)
    return clean.new_zeros(clean.shape, dtype=wide).index_put_(where, edited.to(wide))
