"""Runs a transformers model as far as the layers that are wanted."""

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from vortex_rs._core import arrays
from vortex_rs._core.arrays import Array
from vortex_rs._core.extras import needs
from vortex_rs._harvest.layers import Layer

with needs("hf"):
    import torch
    from torch import Tensor

    from vortex_rs._harvest import checkpoint, weights
    from vortex_rs.atlas.torch.interface import Stack, inference

# How many tokens' rows are compared to see if padding changes them. It is prime so that it is not a
# multiple of any block size that a model may use.
_TRIAL_TOKENS = 7


class _StopForward(Exception):
    """Raised by a hook to end the forward pass once every wanted layer has been captured."""


class Network:
    def __init__(self, source: checkpoint.Checkpoint, layers: list[Layer], context: int) -> None:
        self._name, self.tokenizer, whole, _, self._model, self._missing = source
        self._layers, self._device = layers, checkpoint.input_device(self._model)
        self.n_tokens = _n_tokens(self._model)
        pad = self.tokenizer.pad_token_id or 0
        self.pad = pad if pad < self.n_tokens else 0
        has_cache = "use_cache" in inspect.signature(self._model.forward).parameters
        self._options = {"return_dict": True} | ({"use_cache": False} if has_cache else {})
        self._stack: Stack | None = None
        # The layers that hooks capture, and whether a pass ends after the last of them.
        self._hooked: list[Layer] = []
        self._stops = False
        # For each named layer, the number of blocks up to and including its own.
        self._blocks: dict[str, int] = {}
        trial = torch.arange(context)[None] % min(self.n_tokens, len(self.tokenizer))
        self.widths = self._trial_run(whole, trial)
        self._check_missing_weights(trial)
        self._is_padding_harmless = self._is_causal(trial)
        self._first_hash = weights.quick_hash(self._model)

    def check_unchanged(self) -> None:
        """The caller's own code runs during a harvest, and may be training this model."""
        if weights.quick_hash(self._model) != self._first_hash:
            raise ValueError(
                "the model's weights changed during the harvest, so the shards would mix two "
                "models. Harvest a copy, from copy.deepcopy"
            )

    def matches(self, found: Array, saved: Array, mask: Array) -> bool:
        """Whether two runs of a window differ by no more than another processor's rounding."""
        x, y = (each[mask].astype(float) for each in (found, saved))
        errors = np.linalg.norm(x - y, axis=-1) / np.linalg.norm(y, axis=-1).clip(1e-30)
        return bool(errors.mean() <= max(16 * torch.finfo(self._model.dtype).eps, 1e-3))

    def rope_base(self, layer: Layer) -> float | None:
        index = self._blocks[layer] if isinstance(layer, str) else layer
        return rope_base(self._model.config.get_text_config(), index)

    def run(self, ids: Array, mask: Array) -> dict[Layer, Array]:
        """Each layer's activations, with zeros for padding."""
        if (top := int(ids.max())) >= self.n_tokens:
            raise ValueError(
                f"the text has the token {self.tokenizer.convert_ids_to_tokens(top)!r}, with id "
                f"{top}, but {self._name} has embeddings for only {self.n_tokens} tokens"
            )
        if self._is_padding_harmless:
            states = self._states(ids, mask)
        else:
            states = self._states_without_padding(ids, mask.sum(1))
        real, found = torch.from_numpy(mask)[..., None], {}
        for layer, state in states.items():
            x = torch.where(real, state.to("cpu", self._model.dtype), 0)
            self._check_finite(layer, x)
            found[layer] = arrays.to_numpy("activations", x)
        return found

    def _states(self, ids: Any, mask: Any = None) -> dict[Layer, Tensor]:
        options = {} if self._hooked == self._layers else {"output_hidden_states": True}
        states = None
        with self._capturing(stop=self._stops) as seen, suppress(_StopForward):
            states = self._call(ids, mask, **options).get("hidden_states")
        return self._gathered(seen, states, ids)

    def _gathered(self, seen: dict[Layer, Tensor], states: Any, ids: Any) -> dict[Layer, Tensor]:
        """Each layer's activations, from what the hooks have `seen` or from `hidden_states`."""
        found, (batch, length) = {}, ids.shape
        for layer in self._layers:
            state = seen.get(layer) if layer in self._hooked else states[layer]
            # A module may act differently on a long input than it did in the trials.
            if state is None or state.ndim != 3 or len(state) != batch or state.shape[1] < length:
                result = "did not run" if state is None else f"has shape {tuple(state.shape)}"
                raise ValueError(
                    f"layer is {layer!r}, which {result} for {batch} windows of {length} tokens; "
                    "expected one row for each token"
                )
            # Models like Longformer pad their input to whole blocks.
            found[layer] = state[:, :length]
        return found

    def _states_without_padding(self, ids: Array, lengths: Array) -> dict[Layer, Tensor]:
        """Runs the windows of each length together."""
        found = {
            layer: torch.zeros(*ids.shape, width, dtype=self._model.dtype)
            for layer, width in self.widths.items()
        }
        for length in set(lengths.tolist()):
            [rows] = (lengths == length).nonzero()
            for layer, state in self._states(ids[rows, :length]).items():
                found[layer][torch.from_numpy(rows), :length] = state.to(found[layer])
        return found

    def _call(self, ids: Any, mask: Any, **options: Any) -> Any:
        ids = torch.as_tensor(ids).long().to(self._device)
        mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask).to(ids)
        try:
            with self._inference():
                return self._model(input_ids=ids, attention_mask=mask, **self._options, **options)
        except (RuntimeError, IndexError, AttributeError, TypeError, ValueError) as error:
            # If there is a stack, the model has already run on token ids alone.
            if self._stack is not None or isinstance(error, RuntimeError | IndexError):
                raise ValueError(
                    f"{self._name} failed on a batch of {len(ids)} windows of {ids.shape[1]} "
                    f"tokens: {error}"
                ) from error
            raise ValueError(
                f"{self._name} failed on {ids.shape[1]} token ids alone ({error}). harvest cannot "
                f"run a model that also needs images or sound; {checkpoint.BY_HAND}"
            ) from error

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """The caller's autocast would give shards in another precision than the model's."""
        with inference(self._model, self._device), torch.autocast(self._device.type, enabled=False):
            yield

    @contextmanager
    def _capturing(self, *, stop: bool) -> Iterator[dict[Layer, Tensor]]:
        seen: dict[Layer, Tensor] = {}

        def keep(layer: Layer, value: Tensor) -> Tensor:
            if layer not in seen:
                seen[layer] = value.clone()
            if stop and len(seen) == len(self._layers):
                raise _StopForward
            return value

        with ExitStack() as hooks:
            for layer in self._hooked:
                assert self._stack is not None
                hooks.enter_context(self._stack.hook(layer, functools.partial(keep, layer))())
            yield seen

    def _trial_run(self, whole: Any, ids: Tensor) -> dict[Layer, int]:
        """Runs one window through the whole model, and returns each wanted layer's width.

        A named layer is always hooked. If hooks also capture exactly the model's `hidden_states`,
        later batches take those from hooks too, and stop early.
        """
        names = [each for each in self._layers if isinstance(each, str)]
        indices = [each for each in self._layers if isinstance(each, int)]
        # If hooks cannot be placed for an index, the model can still be run to its end.
        with self._inference(), nullcontext() if names else suppress(Exception):
            self._stack = stack = Stack.of(whole)
            self._blocks = {name: _block_of(stack.layer(name).site.module) for name in names}
            self._hooked = [*names]
            with suppress(ValueError):
                for index in indices:
                    stack.layer(index)
                self._hooked = self._layers
        with self._capturing(stop=False) as seen:
            states = self._call(ids, None, output_hidden_states=True).hidden_states
        for index in indices:
            self._check_index(index, states, ids)
        if not all(
            n in seen and torch.equal(seen[n].to(states[n].device), states[n]) for n in indices
        ):
            self._hooked = [*names]
        self._stops = self._hooked == self._layers and _can_stop(self._model)
        found = self._gathered(seen, states, ids)
        return {layer: state.shape[-1] for layer, state in found.items()}

    def _check_index(self, index: int, states: tuple[Tensor, ...] | None, ids: Tensor) -> None:
        if states is None:
            raise ValueError(f"model {self._name} gives no hidden_states")
        if index >= len(states):
            last = len(states) - 1
            raise ValueError(f"layer is {index}, but the model has hidden states 0 to {last}")
        if states[index].shape[:-1] != ids.shape:
            raise ValueError(
                f"layer is {index}, which for {ids.shape[1]} tokens has shape "
                f"{tuple(states[index].shape)}; expected one row for each token"
            )

    def _check_missing_weights(self, ids: Tensor) -> None:
        """Raises if a wanted layer depends on a weight that the checkpoint lacks.

        Missing weights are NaN, but a weight that only selects, as among experts, passes no NaN on.
        So this also runs the model with random values in their place, and compares.
        """
        if not self._missing:
            return
        states, generator = self._states(ids), torch.Generator().manual_seed(0)
        own = (*self._model.parameters(), *self._model.buffers())
        nan_filled = [x for x in own if x.is_floating_point() and x.numel() and x.isnan().all()]
        for value in nan_filled:
            value.detach().copy_(torch.rand(value.shape, generator=generator))
        others = self._states(ids)
        for value in nan_filled:
            value.detach().fill_(math.nan)
        for layer in self._layers:
            if not torch.equal(states[layer], others[layer]):
                raise self._missing_weights_error(layer)

    def _is_causal(self, ids: Tensor) -> bool:
        """Whether a token's rows depend neither on later tokens, nor on how many there are.

        Only then is padding sure to change nothing, whatever the model does with a mask.
        """
        # LongRoPE changes its rotary frequencies with the length, but by too little to detect in a
        # few tokens at half precision.
        if "longrope" in str(getattr(self._model.config.get_text_config(), "rope_parameters", "")):
            return False
        if (count := min(_TRIAL_TOKENS, ids.shape[1] - 1)) == 0:
            return True
        changed = torch.cat([ids[:, :count], ids[:, count - 1 : -1]], 1)
        states, others = self._states(ids), self._states(changed)
        if not all(torch.equal(states[n][:, :count], others[n][:, :count]) for n in states):
            return False
        rounding = max(4 * torch.finfo(self._model.dtype).eps, 1e-4)
        return all(
            torch.dist(alone.float(), states[n][:, :count]) <= rounding * alone.float().norm()
            for n, alone in self._states(ids[:, :count]).items()
        )

    def _missing_weights_error(self, layer: Layer) -> ValueError:
        return ValueError(
            f"{self._name} lacks weights that layer {layer} needs. It has none for "
            f"{_abbreviated(self._missing)}"
        )

    def _check_finite(self, layer: Layer, x: Tensor) -> None:
        if all(math.isfinite(end) for end in torch.aminmax(x)):
            return
        if self._missing and x.isnan().any():
            raise self._missing_weights_error(layer)
        raise ValueError(f"the activations overflow or are NaN in {x.dtype}; try a wider dtype")


def _block_of(module: str) -> int:
    """The number of the block that holds a module, from 1. It is 0 outside the blocks."""
    return next((int(part) + 1 for part in module.split(".") if part.isdecimal()), 0)


def _can_stop(model: Any) -> bool:
    """A module that is stopped midway does not give back the offloaded weights that it fetched."""
    return not any(
        weight.is_meta
        for module in model.modules()
        if module._modules
        for weight in module.parameters(recurse=False)
    )


def _abbreviated(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _n_tokens(model: Any) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (NotImplementedError, AttributeError):
        return 1 << 31


def rope_base(config: Any, layer: int) -> float | None:
    """The model's rotary base, if it has one.

    Some models have a base for each type of block. Then this is the base of the block before
    `layer`.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in parameters and (types := getattr(config, "layer_types", None)):
        parameters = parameters.get(types[min(max(layer, 1), len(types)) - 1]) or {}
    base = parameters.get("rope_theta", getattr(config, "rope_theta", None))
    return None if base is None else float(base)
