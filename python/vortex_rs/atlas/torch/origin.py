"""Refuses to splice an atlas into a model or layer that it was not fitted on."""

import re
from typing import Any

from vortex_rs.atlas._identity import PRECISIONS, ModelIdentity, public_name
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas.torch.digest import digest
from vortex_rs.atlas.torch.hooks import Site
from vortex_rs.atlas.torch.text_model import unwrapped

_WAY_OUT = "Pass check_origin=False if that is intended"
# The form of SAELens's hook names. A hook on the residual stream before a block has passed 0 more
# blocks than the block's number, and a hook after the block has passed 1 more.
_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")
_BLOCKS_PASSED = {"hook_resid_pre": 0, "hook_in": 0, "hook_resid_post": 1, "hook_out": 1}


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


def check_layer(provenance: Provenance, layer: int, site: Site) -> None:
    if provenance.layer is not None:
        fitted, is_same = f"layer {provenance.layer}", provenance.layer == layer
    elif place := _IN_BLOCK.fullmatch(provenance.hook or ""):
        fitted, is_same = place[0], _is_at(int(place[1]), place[2], site)
    else:
        return
    if not is_same:
        raise ValueError(f"layer is {layer}, but this atlas was fitted on {fitted}. {_WAY_OUT}")


def _is_at(block: int, hook: str, site: Site) -> bool:
    """Whether a SAELens hook and a site lie between the same two blocks."""
    own = site.module.rpartition(".")[2]
    if hook not in _BLOCKS_PASSED or not own.isdigit():
        return False
    return block + _BLOCKS_PASSED[hook] == int(own) + (site.side == "output")
