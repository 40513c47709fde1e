"""Checks a model that the caller has loaded, and finds the part of it to run."""

import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vortex_rs._harvest import checkpoint
from vortex_rs._harvest.adapter import refuse_changes_to_input
from vortex_rs._harvest.checkpoint import Checkpoint

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def adopt(
    model: Any, tokenizer: Any, context: int, dtype: str | None, device: str | None
) -> Checkpoint:
    """The model is never moved or converted, so `dtype` and `device` must be its own, or None."""
    root = _root(model)
    name = root.name_or_path or type(root).__name__
    if tokenizer is None:
        raise ValueError("tokenizer is missing, which a loaded model needs. Pass tokenizer=")
    _refuse_sharded(model)
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            refuse_changes_to_input(name, config)
    used = root.get_encoder() if root.config.is_encoder_decoder else root.base_model
    checkpoint.check_takes_ids(name, root, used)
    checkpoint.check_context(name, context, checkpoint.max_positions(root.config, context))
    if used.dtype not in _DTYPES:
        raise ValueError(f"model is in {used.dtype}; expected float32, bfloat16 or float16")
    if dtype is not None and getattr(torch, dtype) != used.dtype:
        raise _not_its_own("dtype", dtype, f"in {used.dtype}")
    own = checkpoint.input_device(used)
    if device is not None and checkpoint.usable_device(device) != own:
        raise _not_its_own("device", device, f"on {own}")
    return Checkpoint(name, tokenizer, model, root, used, [])


def _root(model: Any) -> Any:
    """The one transformers model inside any wrappers, such as peft's and `torch.compile`'s."""
    inner = model.modules() if isinstance(model, nn.Module) else ()
    found = [each for each in inner if isinstance(each, PreTrainedModel)]
    if not found:
        raise TypeError(
            f"model is a {type(model).__name__}; expected a transformers model, its name or its "
            "folder"
        )
    if not set(found) <= set(found[0].modules()):
        raise ValueError(
            f"model is a {type(model).__name__} that holds several transformers models. Give the "
            "one to harvest"
        )
    return found[0]


def _refuse_sharded(model: nn.Module) -> None:
    """A pass that stops early, in one process, would leave the other processes waiting."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if any(
        (tensors is not None and isinstance(weight, tensors.DTensor))
        or any(hasattr(weight, mark) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_id"))
        for weight in model.parameters()
    ):
        raise ValueError(
            "model has weights that are spread over processes, as by FSDP or DeepSpeed. Save it, "
            "and give its folder"
        )


def _not_its_own(name: str, given: object, own: str) -> ValueError:
    return ValueError(
        f"{name} is {given!r}, but the model is {own}, and harvest does not change a loaded "
        f"model. Leave {name} out, or call model.to first"
    )
