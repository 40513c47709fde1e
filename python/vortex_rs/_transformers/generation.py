"""Makes `generate` right for prompts that are padded on the right."""

from typing import Any

from torch import Tensor

from vortex_rs._transformers.attention_kinds import GAPS, AttentionKind
from vortex_rs.mamba._interface import last_real


def make_methods(base: Any, kind: AttentionKind | None) -> dict[str, Any]:
    """The methods that override those of `base`, a class that can `generate`."""

    def positions(model: Any, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Any:
        """Gives padding the position of the real token before it.

        transformers gives padding position 0, and numbers new tokens on from the last position.
        """
        found = base._prepare_position_ids_for_generation(model, inputs_tensor, model_kwargs)
        mask = model_kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] != found.shape[-1]:
            return found
        return found.gather(-1, last_real(mask != 0).clamp(min=0).to(found.device).expand_as(found))

    def prefill(
        model: Any,
        input_ids: Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mask = model_kwargs.get("attention_mask")
        ends_in_padding = isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, -1].all()
        if ends_in_padding and kind and not kind.skips_gaps(model.config.get_text_config()):
            raise ValueError(GAPS)
        if ends_in_padding and generation_config.prefill_chunk_size:
            raise ValueError(
                "with prefill_chunk_size, a prompt that is padded on the right may end before the "
                "chunk from which its next token is drawn; pad on the left"
            )
        return base._prefill(model, input_ids, generation_config, model_kwargs, *args, **kwargs)

    return {"_prepare_position_ids_for_generation": positions, "_prefill": prefill}
