"""Refuses to put an atlas into a model or layer that it was not fitted on."""

import re
from typing import Any

from vortex_rs.atlas._identity import PRECISIONS, ModelIdentity, public_name
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch.digest import digest
from vortex_rs.atlas.torch.hooks import Side, Site
from vortex_rs.atlas.torch.site import Stack
from vortex_rs.atlas.torch.text_model import unwrapped

_WAY_OUT = "Pass check_origin=False if that is intended"
# The form of TransformerLens's hook names, and those of them that are on the residual stream.
_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")
_SIDES: dict[str, Side] = {
    "hook_resid_pre": "input",
    "hook_in": "input",
    "hook_resid_post": "output",
    "hook_out": "output",
}


def check_model(provenance: Provenance, model: Any) -> None:
    root = unwrapped(model)
    name = public_name(root.name_or_path) or None
    has_digest = any(key in PRECISIONS for key in provenance.digest or ())
    own = ModelIdentity(name, digest(model) if has_digest else None)
    if provenance.identity.differs_from(own):
        described = type(root).__name__ + (f" from {name}" if name else "")
        weights = ", whose weights differ" if own.digest else ""
        raise ValueError(
            f"this atlas was fitted on {provenance.model or 'another model'}, but model is a "
            f"{described}{weights}. {_WAY_OUT}"
        )
    if provenance.cleaned:
        raise ValueError(
            f"this atlas was fitted on cleaned activations, but a model gives raw ones. {_WAY_OUT}"
        )


def check_layer(provenance: Provenance, layer: int | str, stack: Stack) -> None:
    """Compares sites and not their names, since an index and several names can mean one site."""
    if provenance.layer is not None:
        fitted, site = f"layer {provenance.layer!r}", _site_of(provenance.layer, stack)
    elif place := _IN_BLOCK.fullmatch(provenance.hook or ""):
        fitted, site = place[0], _site_at_block(place[1], place[2], stack)
    elif provenance.hook and (site := _site_of(provenance.hook, stack)):
        # With a transformers model, SAELens names a hook after its module.
        fitted = provenance.hook
    else:
        return
    if site is None or not stack.hold_the_same(site, stack.layer(layer).site):
        raise ValueError(f"layer is {layer!r}, but this atlas was fitted on {fitted}. {_WAY_OUT}")


def _site_of(layer: int | str, stack: Stack) -> Site | None:
    try:
        return stack.layer(layer).site
    except ValueError:
        return None


def _site_at_block(number: str, hook: str, stack: Stack) -> Site | None:
    """The site of a TransformerLens hook, if that is before or after a block."""
    names = (each.site.module.rpartition(".") for each in stack.layers if each)
    blocks = next((parent for parent, _, own in names if own.isdigit()), None)
    if hook not in _SIDES or (name := f"{blocks}.{number}") not in dict(
        stack.owner.named_modules()
    ):
        return None
    return Site(name, _SIDES[hook], 0)
