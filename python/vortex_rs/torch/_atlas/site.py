"""Finds where in a transformers model one of its `hidden_states` is made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

Change = Callable[[Tensor], Tensor]
# For classes that collect their hidden states by hand: whether the first is the blocks' input.
_STARTS_WITH_INPUT: dict[type, bool] = {}


@dataclass(frozen=True)
class Stack:
    """A model's blocks, and the innermost model that runs them, whose call has the token ids."""

    owner: Any
    blocks: list[nn.Module]

    @classmethod
    def of(cls, model: object) -> "Stack":
        """Looks through wrappers, as of adapters. Like `harvest`, it takes a model's encoder."""
        inner = model.modules() if isinstance(model, nn.Module) else ()
        root: Any = next((each for each in inner if isinstance(each, PreTrainedModel)), None)
        if root is None:
            raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
        owner = root.get_encoder() if root.config.is_encoder_decoder else root.base_model
        owner = getattr(owner, "language_model", owner)
        count = getattr(owner.config.get_text_config(), "num_hidden_layers", None)
        if (found := _find_blocks(owner, owner, count)) is None:
            raise ValueError(f"model is a {type(root).__name__}, with no list of blocks to splice")
        return found

    @property
    def width(self) -> int:
        return int(self.owner.config.get_text_config().hidden_size)

    def hook(self, layer: int, change: Change) -> Callable[[], RemovableHandle]:
        """Gives a function that starts passing `hidden_states[layer]` through `change`."""
        return _hook(*self._sites(self._starts_with_input())[layer], change)

    def _sites(self, starts_with_input: bool) -> list[tuple[nn.Module, str]]:
        outputs = [(block, "output") for block in self.blocks]
        if not starts_with_input:
            return [*outputs, (self.owner, "result")]
        if getattr(self.owner.config, "tie_last_hidden_states", None) is not False:
            outputs[-1] = (self.owner, "result")
        return [(self.blocks[0], "input"), *outputs]

    def _starts_with_input(self) -> bool:
        recorded = self.owner.can_record_outputs.get("hidden_states")
        if recorded is not None:
            recorders = recorded if isinstance(recorded, list) else [recorded]
            return all(getattr(each, "capture_initial_hidden_state", True) for each in recorders)
        if type(self.owner) not in _STARTS_WITH_INPUT:
            _STARTS_WITH_INPUT[type(self.owner)] = self._find_out()
        return _STARTS_WITH_INPUT[type(self.owner)]

    def _find_out(self) -> bool:
        """Runs the model on three tokens, and sees which order its hidden states have."""
        seen: dict[tuple[nn.Module, str], Tensor] = {}

        def watch(site: tuple[nn.Module, str]) -> RemovableHandle:
            return _hook(*site, lambda value: seen.setdefault(site, value.clone()))()

        handles = [watch(site) for site in {*self._sites(True), *self._sites(False)}]
        device = self.owner.device
        try:
            devices = [] if device.type == "cpu" else [device]
            with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
                ids = torch.arange(3, device=device)[None]
                states = self.owner(ids, output_hidden_states=True, return_dict=True).hidden_states
        finally:
            for handle in handles:
                handle.remove()
        for starts_with_input in (True, False):
            values = [seen.get(site) for site in self._sites(starts_with_input)]
            if len(values) == len(states) and all(
                value is not None and torch.equal(value, state)
                for value, state in zip(values, states, strict=True)
            ):
                return starts_with_input
        raise ValueError(
            f"model is a {type(self.owner).__name__}, whose hidden_states are not its blocks' "
            "results. Hook the layer yourself, with atlas.to_torch()"
        )


def _find_blocks(module: nn.Module, owner: nn.Module, count: int | None) -> Stack | None:
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return Stack(owner, list(child))
    return next(filter(None, (_find_blocks(c, owner, count) for c in module.children())), None)


def _hook(module: nn.Module, where: str, change: Change) -> Callable[[], RemovableHandle]:
    def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    def on_output(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, Tensor):
            return change(output)
        return type(output)([change(output[0]), *output[1:]])

    def on_result(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        old, new = output[0], change(output[0])

        def swapped(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(swapped, value))
            return new if value is old else value

        if isinstance(output, tuple):
            return swapped(output)
        for name in list(output):
            output[name] = swapped(output[name])
        return output

    if where == "input":
        return lambda: module.register_forward_pre_hook(on_input, with_kwargs=True)
    # First in line, so that transformers' own hooks record the changed values.
    hook = on_output if where == "output" else on_result
    return lambda: module.register_forward_hook(hook, prepend=True)
