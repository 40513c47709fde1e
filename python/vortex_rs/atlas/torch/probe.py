"""Runs a text model on a few tokens, and records what passes between its modules."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vortex_rs.atlas.torch.hooks import Change, Side, Site, register
from vortex_rs.atlas.torch.inference import inference, package_of

LENGTH = 5
# A model may not run without the hooks of these packages, which move, gather or record tensors.
_NEEDED_HOOKS = ("torch", "transformers", "accelerate", "peft", "deepspeed")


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

    def keeper(name: str, side: Side) -> Change:
        def keep(tensor: Tensor) -> None:
            site = Site(name, side, calls[name, side])
            observations.append(Observation(site, tensor, tensor.clone()))
            calls[name, side] += 1

        return _in_this_thread(keep)

    with _undisturbed(model) as hooks:
        hooks.enter_context(register(model, "result", keeper("", "result")))
        for name, module in outer_modules(model):
            for side in ("input", "output"):
                hooks.enter_context(register(module, side, keeper(name, side)))
        ids = _token_ids(model, (1, LENGTH))
        output = model(input_ids=ids, output_hidden_states=True, return_dict=True)
    if getattr(output, "pooler_output", None) is not None:
        # A change to the result would come too late for the pooler.
        observations = [each for each in observations if each.site.side != "result"]
    return tuple(getattr(output, "hidden_states", None) or ()), observations


def watch(
    model: Any, sites: list[Site], shape: tuple[int, int] = (1, LENGTH)
) -> list[tuple[int, list[Tensor]]]:
    """Runs the model on ids of this shape. Gives each site's number of calls, and its tensors."""
    calls: list[list[None]] = [[] for _ in sites]
    tensors: list[list[Tensor]] = [[] for _ in sites]

    def add_hooks(hooks: ExitStack, site: Site, own: list[None], seen: list[Tensor]) -> None:
        module, thread = model.get_submodule(site.module), threading.get_ident()
        hooks.enter_context(
            module.register_forward_pre_hook(
                lambda *_: own.append(None) if threading.get_ident() == thread else None
            )
        )
        keep = _in_this_thread(lambda tensor: seen.append(tensor.clone()))
        hooks.enter_context(register(module, site.side, keep))

    with _undisturbed(model) as hooks:
        for each in zip(sites, calls, tensors, strict=True):
            add_hooks(hooks, *each)
        model(input_ids=_token_ids(model, shape), return_dict=True)
    return list(zip(map(len, calls), tensors, strict=True))


def outer_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The named modules, without those inside a transformer block.

    A change inside a block would miss the residual stream, so no hidden state is taken there.
    """
    for name, child in module.named_children():
        yield prefix + name, child
        if not isinstance(child, GradientCheckpointingLayer):
            yield from outer_modules(child, f"{prefix}{name}.")


def _in_this_thread(read: Callable[[Tensor], None]) -> Change:
    """A change that leaves every tensor as it is, and shows `read` those of the present thread."""
    thread = threading.get_ident()

    def change(tensor: Tensor) -> Tensor:
        if threading.get_ident() == thread:
            read(tensor)
        return tensor

    return change


def _device(model: Any) -> torch.device:
    device: torch.device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device


def _token_ids(model: Any, shape: tuple[int, int]) -> Tensor:
    # The lowest ids are often special, and a pad token's embedding may be all zeros.
    size = getattr(getattr(model, "config", None), "vocab_size", None) or 4 + LENGTH
    return torch.arange(4, 4 + math.prod(shape), device=_device(model)).view(shape) % size


@contextmanager
def _undisturbed(model: Any) -> Iterator[ExitStack]:
    """A scope in which a call of the model leaves no trace. Hooks go on the stack that it gives."""
    with inference(model, _device(model)), _without_user_hooks(model), ExitStack() as hooks:
        yield hooks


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
        if package_of(hook) not in _NEEDED_HOOKS
    ]
    for hooks, key, hook in hidden:
        hooks[key] = elsewhere(hook)
    try:
        yield
    finally:
        for hooks, key, hook in hidden:
            if key in hooks:
                hooks[key] = hook
