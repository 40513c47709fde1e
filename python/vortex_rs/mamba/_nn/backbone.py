"""The language model without its head: an embedding, blocks and a norm."""

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core import checks
from vortex_rs.mamba._nn.attention import MHA
from vortex_rs.mamba._nn.block import Block, Factory, GatedMLP, add_and_normalise
from vortex_rs.mamba._nn.mamba import Mamba
from vortex_rs.mamba._nn.mamba2 import Mamba2
from vortex_rs.mamba._nn.mamba3 import Mamba3
from vortex_rs.mamba._nn.norm import RMSNorm
from vortex_rs.torch._embedding import embed

_LAYERS: dict[str, Any] = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}


def create_block(
    d_model: int,
    d_intermediate: int | None = 0,
    ssm_cfg: dict[str, Any] | None = None,
    attn_layer_idx: list[int] | None = None,
    attn_cfg: dict[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Block:
    """One block of a model, from the fields of a `MambaConfig`."""
    if layer_idx in (attn_layer_idx or ()):
        layer, options = MHA, dict(attn_cfg or {})
    else:
        options = copy.deepcopy(dict(ssm_cfg or {}))
        if (kind := options.pop("layer", "Mamba1")) not in _LAYERS:
            raise ValueError(f"ssm_cfg has layer={kind!r}; expected one of {', '.join(_LAYERS)}")
        layer = _LAYERS[kind]
    factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
    mlp: Factory = nn.Identity
    if d_intermediate is None or checks.integer("d_intermediate", d_intermediate, 0):
        mlp = partial(GatedMLP, hidden_features=d_intermediate, device=device, dtype=dtype)
    mixer = partial(layer, layer_idx=layer_idx, **options, **factory_kwargs)
    norm = _norm(rms_norm, norm_epsilon, **factory_kwargs)
    block = Block(d_model, mixer, mlp, norm, fused_add_norm, residual_in_fp32)
    vars(block)["layer_idx"] = layer_idx
    return block


def _norm(is_rms: bool, eps: float, **factory_kwargs: Any) -> Factory:
    return partial(RMSNorm if is_rms else nn.LayerNorm, eps=eps, **factory_kwargs)


@torch.no_grad()
def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """Initialises one module of a model, for use with `Module.apply`.

    It draws embeddings and zeroes biases. It also shrinks the projections that write to the
    residual stream, so that the stream's variance does not grow with depth.
    """
    if isinstance(module, nn.Embedding):
        module.weight.normal_(0, initializer_range)
    bias = module.bias if isinstance(module, nn.Linear) else None
    if bias is not None and not getattr(bias, "_no_reinit", False):
        bias.zero_()
    for name, weight in module.named_parameters() if rescale_prenorm_residual else ():
        if name in ("out_proj.weight", "fc2.weight"):
            # Drawn again as `nn.Linear` does, so that a second call does not shrink it twice.
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
            weight.div_(math.sqrt(n_layer * n_residuals_per_layer))


class MixerModel(nn.Module):
    """Maps (batch, length) token ids to (batch, length, d_model).

    Args:
        initializer_cfg: Arguments for `init_weights`.
        The rest: As the fields of a `MambaConfig`, but `vocab_size` is not padded.
    """

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int | None = 0,
        vocab_size: int | None = None,
        ssm_cfg: dict[str, Any] | None = None,
        attn_layer_idx: list[int] | None = None,
        attn_cfg: dict[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: dict[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        indices = range(checks.integer("n_layer", n_layer, 0))
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        sizes = checks.integer("vocab_size", vocab_size, 1), checks.integer("d_model", d_model, 1)
        self.embedding = nn.Embedding(*sizes, **factory_kwargs)
        block = partial(
            create_block,
            d_model,
            d_intermediate,
            ssm_cfg,
            attn_layer_idx,
            attn_cfg,
            norm_epsilon=norm_epsilon,
            rms_norm=rms_norm,
            residual_in_fp32=residual_in_fp32,
            fused_add_norm=fused_add_norm,
            **factory_kwargs,
        )
        self.layers: Any = nn.ModuleList(block(layer_idx=index) for index in indices)
        self.norm_f = _norm(rms_norm, norm_epsilon, **factory_kwargs)(d_model)
        depth: dict[str, Any] = {
            "n_layer": n_layer,
            "n_residuals_per_layer": 1 if d_intermediate == 0 else 2,
        }
        self.apply(partial(init_weights, **depth, **initializer_cfg or {}))

    def forward(
        self, input_ids: Tensor, inference_params: Any = None, **mixer_kwargs: Any
    ) -> Tensor:
        x, residual = embed(self.embedding, input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_normalise(self, self.norm_f, x, residual)[0]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        return {
            index: layer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, layer in enumerate(self.layers)
        }
