"""Finds an adapter, such as LoRA, in a model's folder or repository, and applies it with peft."""

import importlib.util
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

_PREFIX = "base_model.model."
_MERGE = "Merge it with peft's merge_and_unload, and harvest the saved result"
_BASE_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*")


class Adapter(NamedTuple):
    name: str
    # The name of the base model.
    base: str
    base_revision: str | None

    @classmethod
    def find(cls, name: str) -> "Adapter | None":
        """The adapter in this folder or repository, if it has one.

        If base weights are in the same folder, they are used in place of the model that the adapter
        names.
        """
        if (path := find_adapter_config_file(name)) is None:
            return None
        if importlib.util.find_spec("peft") is None:
            raise ModuleNotFoundError(
                f"model {name} has an adapter, which needs peft. Run pip install peft", name="peft"
            )
        if any(path for pattern in _BASE_WEIGHTS for path in Path(name).glob(pattern)):
            return cls(name, name, None)
        settings = json.loads(Path(path).read_bytes())
        if not (base := settings.get("base_model_name_or_path")):
            raise ValueError(
                f"model {name} is an adapter that names no base model. Set "
                "base_model_name_or_path in its adapter_config.json"
            )
        return cls(name, base, settings.get("revision"))

    @property
    def has_tokenizer(self) -> bool:
        found = cached_file(
            self.name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
        )
        return found is not None

    def apply(self, model: Any) -> dict[str, Tensor]:
        """Adapts a model that has no head, in place.

        Returns any weights that peft added to the model but that the adapter's file lacks.
        """
        import peft

        config = peft.PeftConfig.from_pretrained(self.name)
        refuse_changes_to_input(self.name, config)
        weights = peft.load_peft_weights(self.name, device="cpu")
        target, inner = model, f"{_PREFIX}{model.base_model_prefix}."
        if not hasattr(model, model.base_model_prefix) and any(
            name.startswith(inner) for name in weights
        ):
            target = _Headless(model)
        # Weights outside the model's own submodules belong to a head, and are dropped.
        parts = tuple(f"{_PREFIX}{name}" for name, _ in target.named_children())
        weights = {
            name: value
            for name, value in weights.items()
            if name.startswith(parts) or not name.startswith(_PREFIX)
        }
        _resize_embeddings(model, target, weights)
        old = set(model.parameters())
        wrapped = peft.PeftModel(target, config)
        result: Any = peft.set_peft_model_state_dict(wrapped, weights)
        # peft saves a second copy of a trained table of embeddings, which it never reads.
        unused = [name for name in result.unexpected_keys if ".modules_to_save." not in name]
        if unused or not weights:
            cause = f"has no place for {unused[0]}" if unused else "has other names for its weights"
            raise ValueError(
                f"the adapter {self.name} does not fit the model {self.base}, which {cause}. "
                + _MERGE
            )
        absent = set(result.missing_keys)
        return {
            name.removeprefix(_PREFIX): weight
            for name, weight in wrapped.named_parameters()
            if name in absent and weight not in old
        }


def refuse_changes_to_input(name: str, config: Any) -> None:
    """Some kinds of adapter work only in the forward pass of peft's wrapper, which is not run."""
    if (
        config.is_prompt_learning
        or config.peft_type in ("XLORA", "POLY")
        or getattr(config, "alora_invocation_tokens", None)
    ):
        raise ValueError(
            f"model {name} has an adapter that changes the model's input, as prompt tuning does, "
            "and not only its weights. harvest cannot run that kind"
        )


class _Headless(nn.Module):
    """Gives a model's weights the names that they had under a head, as in an adapter's file."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.add_module(model.base_model_prefix, model)
        self.base_model_prefix = model.base_model_prefix
        self.config, self.get_input_embeddings = model.config, model.get_input_embeddings


def _resize_embeddings(model: Any, target: nn.Module, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens has the whole, larger table of embeddings."""
    table = model.get_input_embeddings()
    name = next(name for name, module in target.named_modules() if module is table)
    for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
        saved = weights.get(f"{_PREFIX}{name}.{suffix}")
        if saved is not None and len(saved) != len(table.weight):
            with torch.random.fork_rng([]):
                model.resize_token_embeddings(len(saved), mean_resizing=False)
            return
