"""Finds the site in a transformers model that a `layer` argument means.

For an index into `hidden_states`, a rule from the model's structure is not enough. The last state
may come before or after the final norm, the first may be the embedding or a block's output, and
blocks may run more than once. So the model is run once, and each state is matched to a tensor that
a hook saw.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vortex_rs._core import checks
from vortex_rs.atlas.torch.hooks import Change, Site, hooked
from vortex_rs.atlas.torch.named_site import measure
from vortex_rs.atlas.torch.names import INPUT, site_named
from vortex_rs.atlas.torch.probe import LENGTH, Observation, outer_modules, probe, watch
from vortex_rs.atlas.torch.text_model import text_model

BY_HAND = "Hook the layer yourself, with atlas.to_torch()"


class Layer(NamedTuple):
    """Activations that can be hooked: one of `hidden_states`, or a module's input or output."""

    site: Site
    width: int
    # Whether the model pads its input there, as Longformer does, so that extra rows follow.
    is_padded: bool


# A cache of each model's layers, with the `_structure` that the model had when they were found.
_FOUND: weakref.WeakKeyDictionary[nn.Module, tuple[Any, list[Layer | None]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Stack:
    """A model, the text model inside it, and the sites at which its activations can be hooked.

    A `layer` is an index into `hidden_states`, a module's name, or that name and ":input".
    """

    model: nn.Module
    owner: Any
    # The site of each hidden state, or None if no hook can reach it.
    layers: list[Layer | None]
    _named: dict[str, Layer] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any) -> "Stack":
        """Finds the layers of the text model inside `model`, which may be wrapped, as by peft."""
        owner = text_model(model)
        structure, known = _structure(owner), _FOUND.get(owner)
        if known is None or known[0] != structure:
            known = _FOUND[owner] = structure, _find_layers(owner)
        return cls(model, owner, known[1])

    def layer(self, layer: int | str) -> Layer:
        """Raises a ValueError that names the cause if the layer cannot be hooked."""
        return self._by_name(layer) if isinstance(layer, str) else self._by_index(layer)

    def hook(self, layer: int | str, change: Change) -> Callable[[], AbstractContextManager[None]]:
        """Gives a function that starts passing the layer's activations through `change`."""
        site = self.layer(layer).site
        return lambda: hooked(self.owner, site, change, runs_once=isinstance(layer, str))

    def hold_the_same(self, first: Site, second: Site) -> bool:
        """Whether two sites have the same activations, as a block's output and the next's input."""
        if first == second:
            return True
        [(_, own), (_, other)] = watch(self.owner, [first, second])
        if len(own) <= first.call or len(other) <= second.call:
            return False
        return torch.equal(own[first.call].cpu(), other[second.call].cpu())

    def _by_index(self, index: int) -> Layer:
        if index >= len(self.layers):
            last = len(self.layers) - 1
            raise ValueError(f"layer is {index}, but the model has hidden states 0 to {last}")
        if (found := self.layers[index]) is None:
            raise ValueError(
                f"layer is {index}, but no module of {type(self.owner).__name__} takes or returns "
                f"hidden_states[{index}] as (batch, length, dims). {BY_HAND}"
            )
        return found

    def _by_name(self, name: str) -> Layer:
        if name not in self._named:
            site = site_named(name, self.model, self.owner)
            may_pad = any(each and each.is_padded for each in self.layers)
            self._named[name] = Layer(site, *measure(self.owner, name, site, may_pad))
        return self._named[name]


def checked_layer(layer: object) -> int | str:
    """Checks a `layer` argument as far as is possible without the model."""
    if not isinstance(layer, str):
        return checks.integer("layer", layer, 0)
    if not layer.removesuffix(INPUT) or layer.isdecimal():
        raise ValueError(f"layer is the string {layer!r}; expected an integer or a module's name")
    return layer


def _structure(model: Any) -> Any:
    """The modules and settings that the sites depend on, to show when cached sites are stale."""
    settings = vars(model.config) if hasattr(model, "config") else {}
    return (
        [(name, type(module)) for name, module in outer_modules(model)],
        {name: value for name, value in settings.items() if isinstance(value, int)},
    )


def _find_layers(model: Any) -> list[Layer | None]:
    name = type(model).__name__
    try:
        states, observations = probe(model)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"model is a {name}, which failed on input_ids alone, so its layers cannot be "
            f"found: {error}. {BY_HAND}"
        ) from error
    if not states:
        raise ValueError(f"model is a {name}, which gives no hidden_states. {BY_HAND}")
    blocks = _blocks(model, observations, states)
    layers: list[Layer | None] = []
    for state in states:
        taken = {layer.site for layer in layers if layer}
        matches = [each for each in observations if each.site not in taken and _holds(each, state)]
        if (best := _best_site(matches, blocks, state)) is None:
            layers.append(None)
        else:
            layers.append(Layer(best.site, state.shape[-1], best.values.shape[1] > LENGTH))
    return layers


def _holds(observation: Observation, state: Any) -> bool:
    """Whether the observed tensor equals this hidden state on the probe's tokens."""
    values = observation.values
    if not isinstance(state, Tensor) or values.ndim != 3 or state.ndim != 3:
        return False
    if len(state) != 1 or state.shape[1] < LENGTH:
        return False
    # A model that is spread over devices moves its results to the device of its input.
    return torch.equal(values[:, :LENGTH].to(state.device), state[:, :LENGTH])


def _blocks(
    model: nn.Module, observations: list[Observation], states: tuple[Tensor, ...]
) -> set[str]:
    """The names of the model's blocks: members of module lists that carry the residual stream.

    Being in a list is not enough. XLM lists its attention modules apart, and the residual stream
    bypasses them.
    """
    found = set()
    for each in observations:
        name = each.site.module
        if each.site.side == "output" and name.rpartition(".")[2].isdigit():
            is_block = isinstance(model.get_submodule(name), GradientCheckpointingLayer)
            if is_block or any(_holds(each, state) for state in states):
                found.add(name)
    return found


def _best_site(matches: list[Observation], blocks: set[str], state: Tensor) -> Observation | None:
    """Chooses the site from which a change reaches everything that reads the state."""
    if at_blocks := [each for each in matches if each.site.module in blocks]:
        # A block that changes nothing makes two states equal, so prefer the identical tensor
        # object.
        return min(
            at_blocks, key=lambda each: (each.tensor is not state, each.site.side == "input")
        )
    # This is usually the final norm.
    if outputs := [each for each in matches if each.site.side == "output"]:
        return min(reversed(outputs), key=lambda each: each.site.module.count("."))
    return next((each for each in matches if each.site.side == "result"), None)
