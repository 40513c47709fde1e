"""Runs a model for inference, and afterwards leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vortex_rs.atlas.torch.eager import FORCE_EAGER

# Attributes that a forward pass may set: transformers' mark that it has added its hooks, and
# RecurrentGemma's cache.
_ATTRIBUTES = ("_output_capturing_hooks_installed", "conv1d_state", "recurrent_states")


@contextmanager
def inference(model: Any, device: torch.device) -> Iterator[None]:
    """Turns off dropout, layer dropping, gradients and compiled code, which would skip new hooks.

    `model.eval()` would do more than set a flag in some modules. `inference_mode` would leave
    tensors in a model's caches that later break training.
    """
    with (
        torch.no_grad(),
        FORCE_EAGER,
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        _restoring(model),
    ):
        for module in model.modules():
            vars(module)["training"] = False
        yield


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    modes = {name: module.training for name, module in model.named_modules()}
    before = [
        (each, set(each._forward_hooks), {k: vars(each)[k] for k in _ATTRIBUTES if k in vars(each)})
        for each in model.modules()
    ]
    attention = getattr(model, "attention_type", None)
    try:
        yield
    finally:
        # BigBird switches to full attention for a short window, and would not switch back.
        if getattr(model, "attention_type", None) != attention:
            model.set_attention_type(attention)
        for name, module in model.named_modules():
            vars(module)["training"] = modes.get(name, model.training)
        for module, hooks, attributes in before:
            # The hooks that record `hidden_states` would stay, and make the model unpicklable.
            for key in module._forward_hooks.keys() - hooks:
                if package_of(module._forward_hooks[key]) == "transformers":
                    del module._forward_hooks[key]
            vars(module).pop(_ATTRIBUTES[0], None)
            vars(module).update(attributes)
        # RWKV halves some of its weights for inference, and this doubles them again for training.
        if model.training and hasattr(model, "_rescale_layers"):
            model._rescale_layers()


def package_of(hook: Any) -> str:
    function = getattr(hook, "func", hook)
    return (getattr(function, "__module__", None) or "").partition(".")[0]
