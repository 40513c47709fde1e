"""Identifies a model's weights, so that a harvest neither misnames them nor mixes two models."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.utils.hub import cached_file

# How many values are copied from a device at a time.
_CHUNK = 1 << 24


def sample_hash(model: Any) -> str:
    """A hash of the config and of a sample of each weight.

    Shards store this hash, and resuming compares it, so no detail of it may change.
    """
    weights = (_loaded(model, name, weight) for name, weight in model.named_parameters())
    return _hash(model, (_sample(weight).float() for weight in weights))


def whole_hash(model: Any) -> str:
    """A hash of the config and of every value, for weights that may have been edited anywhere.

    A sample would miss an edit to one token's embedding. Shards store this hash too.
    """
    # A pooler that the checkpoint lacked is random in each process, and no layer depends on it.
    state = (
        _loaded(model, name, value)
        for name, value in model.state_dict().items()
        if "pooler" not in name.split(".")
    )
    return _hash(model, (part for x in _plain(state) for part in x.flatten().split(_CHUNK)))


def quick_hash(model: Any) -> str:
    """A hash that is cheap enough to take for each shard, since it skips offloaded weights."""
    weights = _plain(weight for weight in model.parameters() if not weight.is_meta)
    return _hash(None, map(_sample, weights))


def equals_checkpoint(root: Any, used: Any) -> bool:
    """Whether every weight of `used`, a part of `root`, is as in the files that `root` came from.

    A model keeps its `name_or_path` however it is trained, so the name alone proves nothing. The
    answer is False if the files are not at hand as safetensors. Nothing is downloaded.
    """
    own = {id(value) for value in used.state_dict(keep_vars=True).values()}
    # Tied weights have several names, and are stored under one.
    tied: dict[int, list[tuple[str, Any]]] = {}
    for name, value in root.state_dict(keep_vars=True).items():
        if id(value) in own:
            tied.setdefault(id(value), []).append((name, value))
    prefix = f"{root.base_model_prefix}."

    def is_stored(name: str, value: Tensor) -> bool:
        key = next((k for k in (name, prefix + name, name.removeprefix(prefix)) if k in files), "")
        return bool(key) and torch.equal(
            files[key].get_tensor(key).to(value.dtype), _loaded(root, name, value).cpu()
        )

    # Missing files and unusual tensors raise many types of exception.
    with suppress(Exception), ExitStack() as opened:
        config = cached_file(root.name_or_path, "config.json", local_files_only=True)
        paths = Path(config).parent.glob("model*.safetensors") if config else ()
        found = [opened.enter_context(safetensors.safe_open(path, "pt")) for path in paths]
        files = {key: file for file in found for key in file.keys()}  # noqa: SIM118
        return len(tied) == len(own) and all(
            any(is_stored(*each) for each in names) for names in tied.values()
        )
    return False


def _loaded(model: Any, name: str, value: Any) -> Any:
    """The entry `name` of the model's state, read from where a device map has offloaded it."""
    if not isinstance(value, Tensor) or not value.is_meta:
        return value
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = getattr(model.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if (stored := getattr(each, "weights_map", None)) is not None:
                return stored[".".join(parts[depth:])].to(value.dtype)
    raise ValueError(f"model has no values for {name}, which is on the meta device")


def _plain(values: Iterable[Any]) -> Iterator[Tensor]:
    """The ordinary tensors that these values are made of. Quantised weights have several."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _plain(value)
        elif hasattr(value, "__tensor_flatten__"):
            yield from _plain(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor):
            yield value.dequantize() if value.is_quantized else value.detach().to_dense()


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: weight.numel() // 1024 | 1]


def _hash(model: Any, tensors: Iterable[Tensor]) -> str:
    settings = {} if model is None else json.loads(model.config.to_json_string())
    kept = {key: value for key, value in settings.items() if key != "transformers_version"}
    digest = hashlib.sha256(json.dumps(kept).encode())
    for tensor in tensors:
        # A copy, since `numpy` makes a storage unresizable for good, which breaks sharded training.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        digest.update(copy.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
