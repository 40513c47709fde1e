"""Finds the module that a name such as "gpt_neox.layers.2.mlp:input" means.

One module has several names. A model with a head puts a prefix before the names of its base model,
and each wrapper adds another. An atlas is often fitted with one form of a model and used with
another, so every form of the name is accepted.
"""

import difflib
import re
from typing import Any

from torch import nn

from vortex_rs.atlas.torch.hooks import Side, Site
from vortex_rs.atlas.torch.text_model import unwrapped

INPUT = ":input"
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"
# What `torch.compile`, FSDP and torch's checkpoint wrapper add anywhere in a name.
_INNER_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", CHECKPOINT_WRAPPED}
# What `DataParallel` and peft add at its start.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")


def site_named(layer: str, model: nn.Module, text: nn.Module) -> Site:
    """The site that `layer` names in `model`, with the module's name within the text model."""
    name = layer.removesuffix(INPUT)
    side: Side = "output" if name == layer else "input"
    if (module := _find(name, model, text)) is None:
        raise ValueError(
            f"layer is {layer!r}, but {type(unwrapped(model)).__name__} has no such module. The "
            f"nearest names are {_nearest(layer, model, text)}"
        )
    if not (own := name_of(module, text)):
        raise ValueError(
            f"layer is {layer!r}, which is not a part of the text model, {type(text).__name__}. "
            "Name a module inside that, or give an index into hidden_states"
        )
    return Site(own, side, 0)


def name_of(module: nn.Module, model: nn.Module) -> str | None:
    """The module's name in `model.named_modules()`, or None if it is not there."""
    return next((name for name, each in model.named_modules() if each is module), None)


def _find(name: str, model: nn.Module, text: nn.Module) -> nn.Module | None:
    root = unwrapped(model)
    modules: dict[str, nn.Module] = {}
    for holder in (model, root, root.base_model, text):
        for own, module in holder.named_modules(remove_duplicate=False):
            modules.setdefault(_plain(own), module)
    bare = _OUTER_WRAPPERS.sub("", _plain(name))
    spellings = (_plain(name), bare, bare.removeprefix(_missing_prefix(root)))
    return next((modules[each] for each in spellings if each and each in modules), None)


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _INNER_WRAPPERS)


def _missing_prefix(root: Any) -> str:
    """What a head would put before this model's names, or "" if it has a head."""
    return f"{root.base_model_prefix}." if root.base_model is root else ""


def _nearest(layer: str, model: nn.Module, text: nn.Module) -> str:
    """The three names of the text model's modules that are most like `layer`."""
    name, colon, _ = layer.partition(":")
    inside = set(text.modules()) - {text}
    names = [
        own
        for own, module in model.named_modules()
        if module in inside and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    ]

    def likeness(own: str) -> float:
        # The user may have left off the prefix, or added one that this form of the model lacks.
        parts = own.split(".")
        tails = (own, ".".join(parts[-name.count(".") - 1 :]))
        return sum(difflib.SequenceMatcher(None, name, tail).ratio() for tail in tails)

    nearest = sorted(names, key=likeness, reverse=True)[:3]
    return ", ".join(repr(own + INPUT * bool(colon)) for own in nearest)
