"""mamba_ssm's language model."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vortex_rs._core import checks
from vortex_rs._core.files import StrPath
from vortex_rs.mamba._nn import files
from vortex_rs.mamba._nn.backbone import MixerModel, init_weights
from vortex_rs.mamba._nn.generation import GenerationMixin
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import require

_HEAD, _EMBEDDING = "lm_head.weight", "backbone.embedding.weight"


@dataclass
class MambaConfig:
    """The sizes and options of a `MambaLMHeadModel`.

    Attributes:
        d_intermediate: The width of an MLP after each mixer, or 0 for none.
        ssm_cfg: Arguments for each mixer. Its "layer" is "Mamba1" (the default), "Mamba2" or
            "Mamba3".
        attn_layer_idx, attn_cfg: The blocks whose mixer is an `MHA`, and its arguments.
        rms_norm: Whether the norms are `RMSNorm`s, or `nn.LayerNorm`s.
        residual_in_fp32, fused_add_norm: As in `Block`.
        pad_vocab_size_multiple: `vocab_size` is rounded up to a multiple of this.
        tie_embeddings: Whether the head's weight is the embedding's.
    """

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


class CausalLMOutput(NamedTuple):
    """The result of `MambaLMHeadModel.forward`."""

    logits: Tensor


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """`mamba_ssm.MambaLMHeadModel`, with the same parameters and files, on any device.

    Args:
        initializer_cfg: May set "initializer_range", the embedding's standard deviation, and
            "rescale_prenorm_residual", whether to shrink each block's last weights with depth.
    """

    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: dict[str, Any] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        # `config` may be any object that has the attributes of a `MambaConfig`.
        options = {
            each.name: getattr(config, each.name) for each in dataclasses.fields(MambaConfig)
        }
        multiple = options.pop("pad_vocab_size_multiple")
        del options["tie_embeddings"]
        rows = checks.integer("vocab_size", config.vocab_size, 1)
        rows += -rows % checks.integer("pad_vocab_size_multiple", multiple, 1)
        options |= {"vocab_size": rows, "device": device, "dtype": dtype}
        self.backbone = MixerModel(**options, initializer_cfg=initializer_cfg)
        self.lm_head = nn.Linear(config.d_model, rows, bias=False, device=device, dtype=dtype)
        self.apply(partial(init_weights, n_layer=config.n_layer, **initializer_cfg or {}))
        self.tie_weights()

    def tie_weights(self) -> None:
        """Makes the head share the embedding's weight, if the config says so."""
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """Gives `logits`, (batch, length, padded vocabulary).

        Args:
            input_ids: (batch, length).
            position_ids: No layer reads them. If they restart, as for packed documents,
                `seq_idx` or `cu_seqlens` must say so too.
            num_last_tokens: If above 0, only that many last tokens get logits.
            mixer_kwargs: For each mixer, such as `Mamba2`'s `seq_idx`.
        """
        if all(mixer_kwargs.get(name) is None for name in ("seq_idx", "cu_seqlens")):
            _refuse_restarts(position_ids)
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        x = x[:, -num_last_tokens:] if num_last_tokens > 0 else x
        return CausalLMOutput(project(self.lm_head, x))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Every layer's states, for `InferenceParams.key_value_memory_dict`."""
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: StrPath,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Self:
        """Loads a folder, or a name on the Hugging Face Hub. No code in its files is run.

        Args:
            kwargs: For the constructor.
        """
        config = _load_config(pretrained_model_name)
        weights = files.load_state_dict_hf(pretrained_model_name)
        model = cls(config, device=device, dtype=dtype, **kwargs)
        if config.tie_embeddings:
            _tie(weights, pretrained_model_name)
        model.load_state_dict(weights)
        return model

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Writes `config.json` and `pytorch_model.bin`, which mamba_ssm loads too."""
        files.save(save_directory, vars(self.config), self.state_dict())


def _refuse_restarts(position_ids: Tensor | None) -> None:
    if position_ids is None or position_ids.shape[-1:] in ((), (1,)):
        return
    require(
        position_ids.diff() >= 0,
        "position_ids restart, but the layers would run those documents together; pass seq_idx, "
        "which Mamba2 layers take, or give each document its own row",
    )


def _load_config(name: StrPath) -> MambaConfig:
    given = files.load_config_hf(name)
    if "model_type" in given:
        raise ValueError(
            f"{name} is in transformers' format, not mamba_ssm's; "
            "load it with transformers, and pass it to vortex_rs.mamba.accelerate"
        )
    if unknown := sorted(given.keys() - {each.name for each in dataclasses.fields(MambaConfig)}):
        raise ValueError(f"the config of {name} has {', '.join(unknown)}, which MambaConfig lacks")
    return MambaConfig(**given)


def _tie(weights: dict[str, Tensor], name: StrPath) -> None:
    """Gives the shared weight both of its names. A safetensors file holds only one of them."""
    found = [weights[key] for key in (_EMBEDDING, _HEAD) if key in weights]
    if len(found) == 2 and not found[0].is_set_to(found[1]) and not torch.equal(*found):
        raise ValueError(
            f"{name} has different weights for {_HEAD} and {_EMBEDDING}, "
            "but its config ties them; set tie_embeddings to false there"
        )
    if found:
        weights[_HEAD] = weights[_EMBEDDING] = found[0]
