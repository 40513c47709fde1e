"""Runs a text model on a few tokens, and records what passes between its modules."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vortex_rs.atlas.torch.eager import FORCE_EAGER
from vortex_rs.atlas.torch.hooks import Side, Site, register

LENGTH = 5
# A model may not run without the hooks of these packages, which move, gather or record tensors.
_NEEDED_HOOKS = ("torch", "transformers", "accelerate", "peft", "deepspeed")
# transformers sets this attribute on a model once it has added its hooks.
_RECORDING = "_output_capturing_hooks_installed"
# RecurrentGemma keeps its cache in these attributes of its modules.
_STATES = ("conv1d_state", "recurrent_states")


class Observation(NamedTuple):
    """A tensor that a hook saw at a site."""

    site: Site
    tensor: Tensor
    # The tensor's values at that moment, since a later step may change it in place.
    values: Tensor


def probe(model: Any) -> tuple[tuple[Tensor, ...], list[Observation]]:
    """Gives the model's `hidden_states`, and the tensors seen at each site, in order of time."""
    observations: list[Observation] = []
    calls: Counter[tuple[str, Side]] = Counter()
    thread = threading.get_ident()

    def watch(name: str, side: Side) -> Callable[[Tensor], Tensor]:
        def keep(tensor: Tensor) -> Tensor:
            if threading.get_ident() == thread:
                observations.append(
                    Observation(Site(name, side, calls[name, side]), tensor, tensor.clone())
                )
                calls[name, side] += 1
            return tensor

        return keep

    device = next(model.parameters()).device
    device = torch.device("cpu") if device.type == "meta" else device
    # The lowest ids are often special, and a pad token's embedding may be all zeros.
    size = getattr(getattr(model, "config", None), "vocab_size", None) or 4 + LENGTH
    ids = torch.arange(4, 4 + LENGTH, device=device)[None] % size
    with ExitStack() as scope:
        scope.enter_context(FORCE_EAGER)
        scope.enter_context(torch.no_grad())
        devices = [] if device.type == "cpu" else [device]
        scope.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        scope.enter_context(_temporary_eval_mode(model))
        scope.enter_context(_without_new_recorders(model))
        scope.enter_context(_without_user_hooks(model))
        scope.enter_context(register(model, "result", watch("", "result")))
        for name, module in outer_modules(model):
            for side in ("input", "output"):
                scope.enter_context(register(module, side, watch(name, side)))
        output = model(input_ids=ids, output_hidden_states=True, return_dict=True)
    if getattr(output, "pooler_output", None) is not None:
        # A change to the result would come too late for the pooler.
        observations = [each for each in observations if each.site.side != "result"]
    return tuple(getattr(output, "hidden_states", None) or ()), observations


def outer_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The named modules, without those inside a transformer block.

    Gradient checkpointing runs a block's modules again in the backward pass, so they make bad
    sites.
    """
    for name, child in module.named_children():
        yield prefix + name, child
        if not isinstance(child, GradientCheckpointingLayer):
            yield from outer_modules(child, f"{prefix}{name}.")


@contextmanager
def _temporary_eval_mode(model: Any) -> Iterator[None]:
    """Turns off dropout and layer dropping, and afterwards restores what a call has changed."""
    kept = [
        (module, name, vars(module)[name])
        for module in model.modules()
        for name in ("training", *_STATES)
        if name in vars(module)
    ]
    attention = getattr(model, "attention_type", None)
    for module in model.modules():
        module.training = False
    try:
        yield
    finally:
        # BigBird gives up sparse attention for good once it has seen a short input.
        if getattr(model, "attention_type", None) != attention:
            model.set_attention_type(attention)
            for module in model.modules():
                module.training = model.training
        for module, name, value in kept:
            setattr(module, name, value)


@contextmanager
def _without_new_recorders(model: nn.Module) -> Iterator[None]:
    """Removes the hooks with which transformers records `hidden_states`, if this call adds them.

    They would stay for good, and a model that has them cannot be pickled.
    """
    before = [
        (each, set(each._forward_hooks), _RECORDING in vars(each)) for each in model.modules()
    ]
    try:
        yield
    finally:
        for module, keys, was_recording in before:
            for key, hook in list(module._forward_hooks.items()):
                if key not in keys and _package(hook) == "transformers":
                    del module._forward_hooks[key]
            if not was_recording:
                vars(module).pop(_RECORDING, None)


@contextmanager
def _without_user_hooks(model: nn.Module) -> Iterator[None]:
    """Hides this thread's call from the user's hooks, which may count or keep what they see."""
    thread = threading.get_ident()

    def elsewhere(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else hook(*args)

    hidden = [
        (hooks, key, hook)
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if _package(hook) not in _NEEDED_HOOKS
    ]
    for hooks, key, hook in hidden:
        hooks[key] = elsewhere(hook)
    try:
        yield
    finally:
        for hooks, key, hook in hidden:
            if key in hooks:
                hooks[key] = hook


def _package(hook: Any) -> str:
    function = getattr(hook, "func", hook)
    return (getattr(function, "__module__", None) or "").partition(".")[0]
