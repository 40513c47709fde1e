"""Connects a hook point to one layer of a transformers model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from vortex_rs.atlas._model import Model
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch import origin
from vortex_rs.atlas.torch.calls import CallTracker
from vortex_rs.atlas.torch.checkpointing import CheckpointPause
from vortex_rs.atlas.torch.cleaner import Cleaner
from vortex_rs.atlas.torch.eager import recompile_when_hooks_change
from vortex_rs.atlas.torch.hooks import Site, SiteHook
from vortex_rs.atlas.torch.names import name_of
from vortex_rs.atlas.torch.point import AttachedPoint, is_hooked
from vortex_rs.atlas.torch.site import BY_HAND, Stack, checked_layer
from vortex_rs.atlas.torch.text_model import unwrapped

__all__ = ["AttachedPoint", "Target", "attach"]

# The children of these are run, or counted, as layers of the model.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def attach(
    atlas: Model,
    provenance: Provenance,
    model: Any,
    layer: int | str | None,
    beyond: str,
    check_origin: bool,
) -> AttachedPoint:
    target = Target(atlas, provenance, model, layer, beyond, check_origin)
    parent, child = _place_of(target.site, target.stack.owner)
    name = f"{name_of(parent, model)}.{child}".removeprefix(".")
    if isinstance(getattr(parent, child, None), AttachedPoint):
        raise ValueError(
            f"model already has a hook point at layer {target.layer!r}. To replace it, first call "
            f"model.get_submodule({name!r}).remove()"
        )
    if hasattr(parent, child):
        raise ValueError(f"model already has an attribute {name}, which the hook point would hide")
    point = target.connect().train(parent.training)
    point.name = name
    parent.add_module(child, point)
    point._handles += [_ChildHandle(parent, child), recompile_when_hooks_change(unwrapped(model))]
    return point


class Target:
    """An atlas and a layer of a model, checked against each other. It adds no hook by itself."""

    def __init__(
        self,
        atlas: Model,
        provenance: Provenance,
        model: Any,
        layer: int | str | None,
        beyond: str,
        check_origin: bool,
    ) -> None:
        frequency = atlas.blocks.frequency
        if atlas.blocks.covariates.width or (frequency.width and frequency.vocabulary is None):
            raise ValueError(
                "this atlas needs covariates or log_frequency, which a model's call does not give. "
                + BY_HAND
            )
        if layer is None and provenance.layer is None:
            raise ValueError("layer is missing, and this atlas does not record one")
        self.layer = checked_layer(provenance.layer if layer is None else layer)
        if check_origin:
            origin.check_model(provenance, model)
        self.stack = Stack.of(model)
        found = self.stack.layer(self.layer)
        if check_origin:
            origin.check_layer(provenance, self.layer, self.stack)
        if found.width != (dims := len(atlas.constant)):
            raise ValueError(
                f"layer {self.layer!r} has a width of {found.width}; the fit had {dims} dims"
            )
        self.site, self._cleaner = found.site, Cleaner(atlas, provenance, beyond, found)

    def connect(self) -> AttachedPoint:
        """Routes the layer through a new point, which is not yet a submodule of the model.

        The hooks are methods and partials. `copy.deepcopy` would share a closure, and a copy of the
        model would then call the original's point.
        """
        point, text = AttachedPoint(), self.stack.owner
        is_needed = partial(is_hooked, point)
        tracker = CallTracker(is_needed)
        change = partial(_change, point, self._cleaner, tracker)
        hook = SiteHook(self.site, change, isinstance(self.layer, str), is_needed)
        point._handles += tracker.register(unwrapped(self.stack.model), text)
        point._handles += hook.register(text)
        point._handles += CheckpointPause(self.site, is_needed).register(text)
        return point


def _change(point: AttachedPoint, cleaner: Cleaner, tracker: CallTracker, h: Tensor) -> Tensor:
    return cleaner.through(point, h, tracker.current())


def _place_of(site: Site, text: nn.Module) -> tuple[nn.Module, str]:
    """The module that gets the point as a child, and the child's name there.

    That is the site's own module, or else the nearest one above it that is not a container.
    """
    path = site.module.split(".") if site.module else []
    words = ["clean"]
    if site.side == "input":
        words.append("input")
    if site.call:
        words.append(f"pass{site.call + 1}")
    while isinstance(parent := text.get_submodule(".".join(path)), _CONTAINERS):
        words.insert(0, path.pop())
    return parent, "_".join(words)


@dataclass
class _ChildHandle:
    """Removes a submodule, as torch's handles remove a hook."""

    parent: nn.Module
    name: str

    def remove(self) -> None:
        if isinstance(getattr(self.parent, self.name, None), AttachedPoint):
            delattr(self.parent, self.name)
