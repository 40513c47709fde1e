"""Finds the part of a transformers model that turns token ids into `hidden_states`."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def unwrapped(model: object) -> Any:
    """The transformers model inside any wrappers, such as those of peft and `torch.compile`."""
    inner = model.modules() if isinstance(model, nn.Module) else ()
    root = next((each for each in inner if isinstance(each, PreTrainedModel)), None)
    if root is None:
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    return root


def text_model(model: object) -> Any:
    """The innermost model that holds the token embeddings, so it has no head or vision tower.

    For an encoder-decoder model, that is the encoder.
    """
    root = unwrapped(model)
    found = root.get_encoder() if root.config.is_encoder_decoder else root
    found = getattr(found, "base_model", found)
    for name in ("language_model", "text_model"):
        if isinstance(part := getattr(found, name, None), PreTrainedModel):
            found = part.base_model
    table = getattr(embedding(found) or embedding(root), "weight", None)
    while True:
        holders = (
            each
            for each in found.modules()
            if each is not found
            and isinstance(each, PreTrainedModel)
            and any(weight is table for weight in each.parameters())
        )
        if (inner := next(holders, None)) is None:
            return found
        found = inner


def embedding(model: Any) -> nn.Module | None:
    """The module that looks up token ids, if the model names one."""
    try:
        found = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return found if isinstance(found, nn.Module) else None
