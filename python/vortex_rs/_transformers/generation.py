"""Makes `generate` right for prompts that are padded on the right."""

from typing import Any

from torch import Tensor


def make_methods(base: Any) -> dict[str, Any]:
    """The methods that override those of `base`, a class that can `generate`."""

    def positions(model: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Any:
        """Gives padding the position of the real token before it.

        transformers gives padding position 0, and numbers new tokens on from the last position.
        """
        mask = model_kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return (mask.long().cumsum(1) - 1).clamp(min=0)
        return base._prepare_position_ids_for_generation(model, inputs_tensor, model_kwargs)

    def prefill(
        model: Any,
        input_ids: Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = model_kwargs.get("attention_mask")
        if generation_config.prefill_chunk_size and mask is not None and not mask[:, -1].all():
            raise ValueError(
                "with prefill_chunk_size, a prompt that is padded on the right may end before the "
                "chunk from which its next token is drawn; pad on the left"
            )
        return base._prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)

    return {"_prepare_position_ids_for_generation": positions, "_prefill": prefill}
