"""Loads a transformers model and its tokenizer, and notes the weights that its files lack."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from vortex_rs._harvest.adapter import Adapter

# What `torch.compile` and `DataParallel` put in the names of a checkpoint's weights.
_WRAPPERS = {r"^_orig_mod\.": "", r"^module\.": "", r"\._orig_mod\.": "."}
# transformers applies an adapter that it finds beside the weights, and then reports only the
# adapter's missing weights. Pointing it at a subfolder that does not exist prevents that.
_NO_ADAPTER = {"subfolder": ".vortex-rs-no-adapter"}
BY_HAND = "save its activations yourself, and give those files to fit"


class Checkpoint(NamedTuple):
    # For errors: the name or path that the model was loaded from.
    name: str
    tokenizer: Any
    # The model with any wrappers, and the transformers model inside them.
    whole: Any
    root: Any
    # The part that is run. It has no head, and is the encoder if there is also a decoder.
    used: Any
    # The names of that part's weights and buffers that the files lack. They are filled with NaN.
    missing: list[str]


def load(name: str, tokenizer: Any, context: int, dtype: str) -> Checkpoint:
    """Loads the model on the CPU. If `tokenizer` is None, it is the one saved with the model."""
    with _loading(name):
        adapter = Adapter.find(name)
    base, revision = (adapter.base, adapter.base_revision) if adapter else (name, None)
    options: dict[str, Any] = {"trust_remote_code": False, "revision": revision}
    with _loading(name, base):
        config = transformers.AutoConfig.from_pretrained(base, **options)
        limit = max_positions(config, context)
    check_context(name, context, limit)
    with _loading(name, base):
        whole, found = transformers.AutoModel.from_pretrained(
            base,
            dtype=dtype,
            output_loading_info=True,
            key_mapping=_WRAPPERS,
            adapter_kwargs=_NO_ADAPTER if adapter and base == name else None,
            **options,
        )
    used = whole.get_encoder() if config.is_encoder_decoder else whole
    check_takes_ids(name, whole, used)
    missing = _fill_with_nan(used, _missing(whole, found["missing_keys"]))
    with _loading(name):
        if adapter:
            missing += _fill_with_nan(used, adapter.apply(whole))
        if adapter and adapter.has_tokenizer:
            base, options["revision"] = name, None
        if tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(base, config=config, **options)
    return Checkpoint(name, tokenizer, whole.eval(), whole, used, missing)


def check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase | None):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}; expected a transformers tokenizer, such "
            "as AutoTokenizer.from_pretrained gives"
        )


def check_context(name: str, context: int, limit: int | None) -> None:
    if limit is not None and 0 < limit < context:
        raise ValueError(f"context is {context}, but {name} has only {limit} positions")


def check_takes_ids(name: str, root: Any, used: Any) -> None:
    if "input_ids" not in inspect.signature(used.forward).parameters:
        part = "the encoder of model" if root.config.is_encoder_decoder else "model"
        raise ValueError(
            f"{part} {name} takes {root.main_input_name}, and not token ids. harvest runs only "
            f"models of text; {BY_HAND}"
        )


def usable_device(device: str) -> torch.device:
    """The device as its tensors name it, so that "cuda" has its index."""
    try:
        tensor = torch.zeros(1, device=device)
        tensor.cpu()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device is {device!r}, which torch cannot use: {error}") from error
    return tensor.device


def input_device(model: nn.Module) -> torch.device:
    """Where to put the token ids. If weights are offloaded, a device map moves the ids itself."""
    return next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))


@contextmanager
def _loading(name: str, base: str | None = None) -> Iterator[None]:
    """Turns a failure to load into a one-line error.

    It also hides transformers' table of missing and unused weights, since the harvest checks those
    itself.
    """
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        cause = "its weights do not have the shapes that its config gives"
        cause = cause if "ignore_mismatched_sizes" in str(error) else str(error)
        if base not in (None, name):
            raise ValueError(
                f"model {name} is an adapter whose base model cannot be loaded. Its "
                f"adapter_config.json names {base} in base_model_name_or_path: {cause}"
            ) from error
        if isinstance(error, OSError | ValueError):
            raise
        raise ValueError(f"model {name} cannot be loaded: {cause}") from error
    finally:
        transformers.logging.set_verbosity(level)


def max_positions(config: Any, context: int) -> int | None:
    """The longest input that the model takes, if its config has a limit.

    Models like RoBERTa number positions from after the pad token's id, and so take fewer tokens
    than `max_position_embeddings`.
    """
    text = config.get_text_config()
    limit: int | None = getattr(text, "max_position_embeddings", None)
    if limit is None or context < limit - (getattr(text, "pad_token_id", None) or 1):
        return limit
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(config)
    for module in skeleton.modules():
        table = getattr(module, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and hasattr(module, "padding_idx"):
            return limit if table.padding_idx is None else limit - table.padding_idx - 1
    return limit


def _missing(model: nn.Module, names: set[str]) -> dict[str, Tensor]:
    """The missing weights, except sinusoidal positions, which models like Marian compute."""
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if name in names
        and "Sinusoidal" not in type(model.get_submodule(name.rpartition(".")[0])).__name__
    }


def _fill_with_nan(used: nn.Module, missing: dict[str, Tensor]) -> list[str]:
    """Fills missing weights with NaN, which shows in any layer that needs them. Returns their
    names.

    transformers would leave them with random or default values, and the activations would look
    plausible.
    """
    own = {*used.parameters(), *used.buffers()}
    lost = {name: x for name, x in missing.items() if x in own and x.is_floating_point()}
    for value in lost.values():
        value.detach().fill_(math.nan)
    return list(lost)
