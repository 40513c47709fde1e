"""Hashes a sample of a model's weights, to tell whether two models are the same.

A hash of the checkpoint's files or of the config would not do: the same weights come with many
heads, wrappers, settings and dtypes. So this reads only the text model's weights, ignores their
names, and hashes them once for each precision that they could be rounded to.
"""

import copy
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs.atlas._identity import ADAPTER, Digest
from vortex_rs.atlas.torch.text_model import text_model

# Stored digests depend on this number, and on every detail of `_sample` and `_hash`.
_SAMPLE_SIZE = 4096
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Only some heads build these parts of the text model, and no hidden state depends on them.
_UNUSED = {"pooler"}
# The attributes by which FSDP and DeepSpeed mark a weight that is spread over processes.
_SHARDED = ("_is_flat_param", "_fsdp_flattened", "ds_id")

# A weight's indices in the lists of modules above it, such as its block's number.
Place = tuple[str, ...]


class _Unreadable(Exception):
    """The weights that the model computes with cannot be read."""


def digest(model: Any) -> Digest:
    """Short hashes of the weights that `hidden_states` depend on, with any adapter merged.

    The result is empty if a weight is offloaded, sharded, quantised or NaN.
    """
    text = text_model(model)
    if _is_quantised_or_sharded(model):
        return {}
    has_adapter = any(_is_attached(module) for module in text.modules())
    try:
        samples = _samples(text, merge=True)
        unmerged = _samples(text, merge=False) if has_adapter else []
    except _Unreadable:
        return {}
    if not samples:
        return {}
    # RWKV halves some of its weights in place for inference.
    is_rescaled = getattr(text, "layers_are_rescaled", False)
    found = {
        name: _hash([(place, values.to(_DTYPES[name]).float()) for place, values in samples])
        for name in ([] if is_rescaled else _precisions([values for _, values in samples]))
    }
    return found | {"signs": _signs(samples)} | ({ADAPTER: _signs(unmerged)} if unmerged else {})


def _samples(model: nn.Module, *, merge: bool) -> list[tuple[Place, Tensor]]:
    with torch.no_grad():
        return [(place, _sample(weight)) for place, weight in _weights(model, (), merge)]


def _signs(samples: list[tuple[Place, Tensor]]) -> str:
    """A hash of the signs alone. A sign bit survives even where a value is rounded to zero."""
    return _hash([(place, values.signbit()) for place, values in samples])


def _is_attached(module: Any) -> bool:
    """Whether this is a peft layer that adds its adapter's result on each call."""
    return "base_layer" in module._modules and not module.merged and not module.disable_adapters


def _is_quantised_or_sharded(model: nn.Module) -> bool:
    marks = ("quantization_method", "_packed_params", "qweight")
    return any(
        getattr(module, mark, None) is not None for module in model.modules() for mark in marks
    ) or any(hasattr(weight, mark) for weight in model.parameters() for mark in _SHARDED)


def _weights(module: Any, place: Place, merge: bool) -> Iterator[tuple[Place, Tensor]]:
    """The weights as the forward pass sees them, after adapters, pruning and parametrizations."""
    children = dict(module.named_children())
    if _is_attached(module) and not merge:
        yield from _weights(module.base_layer, place, merge)
        for adapter in module.active_adapters:
            scale = repr(getattr(module, "scaling", {}).get(adapter))
            for name, weight in module.named_parameters():
                if adapter in name.split("."):
                    yield (*place, scale), weight
        return
    if "base_layer" in children:
        yield from _weights(_merged(module), place, merge)
        return
    if "original_module" in children and "modules_to_save" in children:
        # peft trains a copy of such a module, and keeps the original beside it.
        copies = children["modules_to_save"]
        active = [copies[name] for name in module.active_adapters if name in copies]
        is_copy_used = active and not module.disable_adapters
        yield from _weights(active[0] if is_copy_used else module.original_module, place, merge)
        return
    for name, weight in module.named_parameters(recurse=False):
        mask = getattr(module, name.removesuffix("_orig") + "_mask", None)
        is_pruned = name.endswith("_orig") and mask is not None
        yield place, weight * mask if is_pruned else weight
    for name in children.pop("parametrizations", ()):
        yield place, getattr(module, name)
    for name, child in children.items():
        if name not in _UNUSED:
            yield from _weights(child, (*place, name) if name.isdigit() else place, merge)


def _merged(layer: Any) -> Any:
    """A copy of the layer that a peft adapter wraps, with the active adapters merged in float32."""
    for weight in layer.parameters():
        _check_readable(weight)
    if layer.merged != layer.disable_adapters:
        return layer.base_layer
    try:
        twin = copy.deepcopy(layer).float()
        if layer.merged:
            twin.unmerge()
        else:
            twin.merge()
    except (NotImplementedError, ValueError, TypeError, RuntimeError) as error:
        # Some kinds of adapter have no merged form.
        raise _Unreadable from error
    return twin.base_layer


def _check_readable(weight: Tensor) -> None:
    is_plain = type(weight) in (nn.Parameter, Tensor) and not weight.is_meta
    if not is_plain or weight.dtype not in (torch.float64, *_DTYPES.values()):
        raise _Unreadable


def _sample(weight: Tensor) -> Tensor:
    """All of a small weight, or one value from each of a large one's `_SAMPLE_SIZE` parts."""
    _check_readable(weight)
    count = weight.numel()
    if count > _SAMPLE_SIZE:
        index = torch.arange(_SAMPLE_SIZE, device="cpu")
        # Even steps could land in one column alone, so a large prime scatters them.
        where = index * count // _SAMPLE_SIZE + index * 2_654_435_761 % (count // _SAMPLE_SIZE)
        weight = weight[torch.unravel_index(where.to(weight.device), weight.shape)]
    values = weight.detach().flatten().to("cpu", copy=True)
    if values.isnan().any():
        raise _Unreadable
    return values


def _precisions(samples: list[Tensor]) -> list[str]:
    """The precisions at which these samples can be hashed.

    Rounding twice can differ from rounding once. So values that were already rounded to one half
    precision cannot give the hash for the other, or for float32.
    """
    dtypes = {values.dtype for values in samples}
    halves = [name for name in ("bfloat16", "float16") if _DTYPES[name] in dtypes]
    if halves:
        return halves if len(halves) == 1 else []
    values = torch.cat([each.float() for each in samples])
    # Initial zeros and ones are exact in any precision.
    values = values[(values != 0) & (values != 1)]
    for name in ("bfloat16", "float16"):
        # A majority is enough, since a model in half precision may keep a few weights in float32.
        if 2 * (values.to(_DTYPES[name]) == values).sum() > len(values):
            return [name]
    return list(_DTYPES)


def _hash(samples: list[tuple[Place, Tensor]]) -> str:
    """The hash depends neither on the order of the weights, nor on how many modules share one."""
    hashes = {
        hashlib.sha256(".".join(place).encode() + b":" + values.numpy().tobytes()).digest()
        for place, values in samples
    }
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:16]
