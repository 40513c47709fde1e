"""Loads a transformers model, and runs it as far as the layers that are wanted."""

import functools
import hashlib
import inspect
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from vortex_rs import _arrays
from vortex_rs._arrays import Array
from vortex_rs._extras import needs
from vortex_rs._warn import warn

with needs("hf"):
    import torch
    import transformers
    from torch import Tensor, nn

    from vortex_rs.torch._atlas.site import Stack

# What `torch.compile` and `DataParallel` put in the names of a checkpoint's weights.
_WRAPPERS = {r"^_orig_mod\.": "", r"^module\.": "", r"\._orig_mod\.": "."}


class _Enough(Exception):
    """Ends a forward pass."""


class Network:
    def __init__(self, name: str, layers: list[int], context: int, dtype: str, device: str) -> None:
        try:
            torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"device is {device!r}, which torch cannot use: {error}") from error
        self._name, self._layers = name, layers
        with _loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            limit = _positions(config, context)
        if limit is not None and 0 < limit < context:
            raise ValueError(f"context is {context}, but {name} has only {limit} positions")
        with _loading(name):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            whole, found = transformers.AutoModel.from_pretrained(
                name,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                key_mapping=_WRAPPERS,
            )
            self._model = (whole.get_encoder() if config.is_encoder_decoder else whole).eval()
            self._missing = _poison(whole, self._model, found["missing_keys"])
            self.digest = _digest(self._model)
            self._model.to(device)
        self._n_tokens = _n_tokens(self._model)
        pad = self.tokenizer.pad_token_id or 0
        self.pad = pad if pad < self._n_tokens else 0
        has_cache = "use_cache" in inspect.signature(self._model.forward).parameters
        self._options = {"return_dict": True} | ({"use_cache": False} if has_cache else {})
        self._stack: Stack | None = None
        self.widths = self._try_out(whole, context)

    def rope_base(self, layer: int) -> float | None:
        return rope_base(self._model.config.get_text_config(), layer)

    def run(self, ids: Array, mask: Array) -> dict[int, Array]:
        """Each layer's activations, with zeros for padding."""
        if (top := int(ids.max())) >= self._n_tokens:
            raise ValueError(
                f"the text has the token {self.tokenizer.convert_ids_to_tokens(top)!r}, with id "
                f"{top}, but {self._name} has embeddings for only {self._n_tokens} tokens"
            )
        if self._stack is None:
            states = self._call(ids, mask, output_hidden_states=True).hidden_states
        else:
            with self._watching(self._stack, stop=True) as states, suppress(_Enough):
                self._call(ids, mask)
        real, found = torch.from_numpy(mask)[..., None], {}
        for layer in self._layers:
            x = torch.where(real, states[layer].to("cpu", self._model.dtype), 0)
            self._check_finite(layer, x)
            found[layer] = _arrays.to_numpy("activations", x)
        return found

    def _call(self, ids: Any, mask: Any, **options: Any) -> Any:
        ids, mask = (torch.as_tensor(each).long().to(self._model.device) for each in (ids, mask))
        try:
            with torch.inference_mode():
                return self._model(input_ids=ids, attention_mask=mask, **self._options, **options)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{self._name} failed on a batch of {len(ids)} windows of {ids.shape[1]} tokens: "
                f"{error}"
            ) from error

    @contextmanager
    def _watching(self, stack: Stack, *, stop: bool) -> Iterator[dict[int, Tensor]]:
        seen: dict[int, Tensor] = {}

        def keep(layer: int, value: Tensor) -> Tensor:
            if layer not in seen:
                seen[layer] = value.clone()
            if stop and len(seen) == len(self._layers):
                raise _Enough
            return value

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(stack.hook(layer, functools.partial(keep, layer))())
            yield seen

    def _try_out(self, whole: Any, context: int) -> dict[int, int]:
        """Runs one window through the whole model, to see if hooks find its `hidden_states`."""
        ids = torch.arange(context)[None] % min(self._n_tokens, len(self.tokenizer))
        seen: dict[int, Tensor] = {}
        with ExitStack() as hooks:
            # A model of any build can still be run whole.
            with suppress(Exception):
                stack = Stack.of(whole)
                seen = hooks.enter_context(self._watching(stack, stop=False))
            states = self._call(ids, torch.ones_like(ids), output_hidden_states=True).hidden_states
        if states is None:
            raise ValueError(f"model {self._name} gives no hidden_states")
        for layer in self._layers:
            if layer >= len(states):
                last = len(states) - 1
                raise ValueError(f"layer is {layer}, but the model has hidden states 0 to {last}")
            if states[layer].shape[:-1] != ids.shape:
                raise ValueError(
                    f"layer is {layer}, which for {context} tokens has shape "
                    f"{tuple(states[layer].shape)}; expected one row for each token"
                )
            if self._missing:
                self._check_finite(layer, states[layer])
        if all(n in seen and torch.equal(seen[n], states[n]) for n in self._layers):
            self._stack = stack
        return {layer: states[layer].shape[-1] for layer in self._layers}

    def _check_finite(self, layer: int, x: Tensor) -> None:
        if all(math.isfinite(end) for end in torch.aminmax(x)):
            return
        if self._missing and x.isnan().any():
            raise ValueError(
                f"{self._name} lacks weights that layer {layer} needs. It has none for "
                f"{_some(self._missing)}"
            )
        raise ValueError(f"the activations overflow or are NaN in {x.dtype}; try a wider dtype")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Also hides transformers' table of missing and unused weights, which are checked here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        cause = "its weights do not have the shapes that its config gives"
        cause = cause if "ignore_mismatched_sizes" in str(error) else str(error)
        raise ValueError(f"model {name} cannot be loaded: {cause}") from error
    finally:
        transformers.logging.set_verbosity(level)


def _positions(config: Any, context: int) -> int | None:
    """RoBERTa and its kin number positions from after the pad token's id, and so have fewer."""
    text = config.get_text_config()
    limit: int | None = getattr(text, "max_position_embeddings", None)
    if limit is None or context < limit - (getattr(text, "pad_token_id", None) or 1):
        return limit
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    for module in outline.modules():
        table = getattr(module, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and hasattr(module, "padding_idx"):
            return limit if table.padding_idx is None else limit - table.padding_idx - 1
    return limit


def _poison(whole: nn.Module, used: nn.Module, missing: set[str]) -> list[str]:
    """transformers gives missing weights random values. NaN shows whether a layer needs them."""
    own = {id(each) for each in (*used.parameters(), *used.buffers())}
    lost = {
        name: value
        for name, value in whole.state_dict(keep_vars=True).items()
        if name in missing and id(value) in own and value.is_floating_point()
    }
    weights = [name for name, value in lost.items() if isinstance(value, nn.Parameter)]
    for name in weights:
        lost.pop(name).detach().fill_(math.nan)
    if lost:
        warn(f"the checkpoint lacks {_some(list(lost))}, so the model's defaults are used")
    return weights


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _n_tokens(model: Any) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (NotImplementedError, AttributeError):
        return 1 << 31


def _digest(model: Any) -> str:
    """Tells checkpoints apart by their settings and a sample of each weight."""
    settings = json.loads(model.config.to_json_string())
    kept = {key: value for key, value in settings.items() if key != "transformers_version"}
    digest = hashlib.sha256(json.dumps(kept).encode())
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // 1024 | 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def rope_base(config: Any, layer: int) -> float | None:
    """Some models have one for each type of layer. This takes that of the block before `layer`."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in parameters and (types := getattr(config, "layer_types", None)):
        parameters = parameters.get(types[min(max(layer, 1), len(types)) - 1]) or {}
    base = parameters.get("rope_theta", getattr(config, "rope_theta", None))
    return None if base is None else float(base)
