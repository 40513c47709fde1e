"""mamba_ssm's attention layer, on torch's own attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vortex_rs._core import checks
from vortex_rs._core.shapes import expect_axes
from vortex_rs.mamba._nn.parameters import depthwise, divisor
from vortex_rs.mamba._nn.states import LayerCache, states_in, write_state
from vortex_rs.mamba._rotary import rotate
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import check_tensors, require, state_dtype
from vortex_rs.torch._submodules import convolve


class MHA(nn.Module):
    """`mamba_ssm`'s self-attention, with the same parameters and initial values, on any device.

    Args:
        embed_dim: The width of the input and the output.
        num_heads, num_heads_kv: The heads of the queries, and those of the keys and values.
        head_dim: By default `embed_dim / num_heads`.
        mlp_dim: The width of both inputs of a gated MLP beside the attention, rounded up to 256.
        softmax_scale: By default one over the root of `head_dim`.
        causal: Whether a token sees only itself and earlier tokens.
        layer_idx: The layer's key in `inference_params`.
        d_conv: The taps of a causal convolution of the queries, keys and values, or 0 for none.
        rotary_emb_dim: How many channels of each head are rotated by the token's position.
        rotary_emb_base: The base of the rotation's frequencies.
        rotary_emb_interleaved: Whether adjacent channels turn together, or the two halves.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = embed_dim = checks.integer("embed_dim", embed_dim, 1)
        self.num_heads = heads = checks.integer("num_heads", num_heads, 1)
        shared = heads if num_heads_kv is None else num_heads_kv
        self.num_heads_kv = shared = divisor("num_heads_kv", shared, heads, "num_heads")
        if head_dim is None:
            head_dim = embed_dim // divisor("num_heads", heads, embed_dim, "embed_dim")
        self.head_dim = head_dim = checks.integer("head_dim", head_dim, 1)
        self.mlp_dim = mlp = checks.integer("mlp_dim", mlp_dim, 0) + -mlp_dim % 256
        self.d_conv = checks.integer("d_conv", d_conv, 0)
        self.rotary_emb_dim = checks.integer("rotary_emb_dim", rotary_emb_dim, 0, head_dim)
        if rotary_emb_dim % 2:
            raise ValueError(f"rotary_emb_dim is {rotary_emb_dim}; expected an even number")
        self.rotary_emb_base = checks.finite("rotary_emb_base", rotary_emb_base, 0, above=True)
        self.rotary_emb_interleaved = rotary_emb_interleaved
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx

        where: dict[str, Any] = {"device": device, "dtype": dtype}
        channels = head_dim * (heads + 2 * shared)
        self.in_proj = nn.Linear(embed_dim, channels + mlp, qkv_proj_bias, **where)
        if d_conv:
            self.conv1d = depthwise(channels, d_conv, True, **where)
        self.out_proj = nn.Linear(head_dim * heads + mlp // 2, embed_dim, out_proj_bias, **where)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Zeros for the keys and values, (batch, max_seqlen, 2, num_heads_kv, head_dim), and for
        the convolution's last inputs if there is one.
        """
        weight = self.out_proj.weight
        shape = (batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim)
        kv = torch.zeros(shape, dtype=dtype or weight.dtype, device=weight.device)
        if not self.d_conv:
            return kv, None
        return kv, kv.new_zeros(batch_size, self.conv1d.weight.shape[0], self.d_conv)

    def forward(self, x: Tensor, inference_params: Any = None) -> Any:
        """Maps (batch, length, embed_dim) to the same shape. In a causal layer with an
        `InferenceParams`, any split of a sequence over several calls gives the same result.
        """
        check_tensors({"x": x})
        expect_axes("x", x, "batch length embed_dim")
        cache = None if inference_params is None else self._cache_in(inference_params, x)
        projected, mlp = project(self.in_proj, x), self.mlp_dim // 2
        qkv, values, gate = projected.split([projected.shape[2] - 2 * mlp, mlp, mlp], -1)
        if self.d_conv:
            qkv = self._convolve(qkv, cache)
        heads = [self.num_heads, self.num_heads_kv, self.num_heads_kv]
        q, k, v = torch.unflatten(qkv, 2, (sum(heads), self.head_dim)).split(heads, 2)

        positions = _positions(inference_params, x)
        if self.rotary_emb_dim:
            q, k = self._rotated(q, k, positions)
        visible = None
        if cache is not None:
            cached = _exchange(cache, k, v, positions)
            if not cache.is_fresh:
                is_ragged = inference_params.lengths_per_sample is not None
                end = cached.shape[1] if is_ragged else inference_params.seqlen_offset + x.shape[1]
                k, v = cached[:, :end].to(q.dtype).unbind(2)
                last = positions if self.causal else positions[:, -1:]
                visible = torch.arange(end, device=x.device) <= last[:, None, :, None]
        y = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)),
            attn_mask=visible,
            is_causal=bool(self.causal) and visible is None,
            scale=self.softmax_scale,
            enable_gqa=self.num_heads != self.num_heads_kv,
        )  # type: ignore[misc]
        y = y.transpose(1, 2).flatten(2)
        return project(
            self.out_proj, torch.cat([y, values * functional.silu(gate)], -1) if mlp else y
        )

    def _cache_in(self, params: Any, x: Tensor) -> LayerCache:
        """This call's rows of the states. The keys and values stand where a scan's state would."""
        (batch, length, _), first = x.shape, getattr(params, "batch_size_offset", 0)
        is_fresh, sizes = not params.seqlen_offset > 0, (first + batch, params.max_seqlen)
        states = states_in(params, self.layer_idx)
        kept = states.get(self.layer_idx)
        is_small = kept is not None and (len(kept[0]) < sizes[0] or kept[0].shape[1] < sizes[1])
        if kept is None or (is_fresh and is_small and not first):
            rows = max(sizes[0], getattr(params, "max_batch_size", 0))
            kept = states[self.layer_idx] = self.allocate_inference_cache(rows, sizes[1])
        kv, conv_state = kept
        if len(kv) < sizes[0] or kv.shape[1] < params.seqlen_offset + length:
            raise ValueError(
                f"inference_params has room for {len(kv)} sequences of {kv.shape[1]} tokens, but "
                f"this call needs {sizes[0]} of {params.seqlen_offset + length}; raise "
                "max_batch_size or max_seqlen"
            )
        # One prompt fills every row, as it does in the other layers.
        own = slice(first, None if is_fresh and sizes[0] == 1 else sizes[0])
        return LayerCache(None if conv_state is None else conv_state[own], kv[own], is_fresh)  # type: ignore[arg-type]

    def _convolve(self, qkv: Tensor, cache: LayerCache | None) -> Tensor:
        if cache is None:
            return convolve(self.conv1d, qkv).y
        history = cache.read(cache.conv_state)
        if history is None:
            history = qkv.new_zeros(len(qkv), *cache.conv_state.shape[1:])
        y, history = convolve(self.conv1d, qkv, history)
        write_state(cache.conv_state, history, y)
        return y

    def _rotated(self, q: Tensor, k: Tensor, positions: Tensor) -> list[Tensor]:
        steps = torch.arange(0, self.rotary_emb_dim, 2, device=q.device, dtype=state_dtype(q))
        angles = positions[..., None, None] * self.rotary_emb_base ** (-steps / self.rotary_emb_dim)
        turn = angles.cos(), angles.sin(), self.rotary_emb_interleaved
        return [rotate(each, *turn).to(each.dtype) for each in (q, k)]


def _positions(params: Any, x: Tensor) -> Tensor:
    """(batch, length): each token's index in its sequence."""
    (batch, length, _), start = x.shape, 0 if params is None else params.seqlen_offset
    if start and params.lengths_per_sample is not None:
        start = params.lengths_per_sample[:batch, None].to(x.device)
    return (torch.arange(length, device=x.device) + start).expand(batch, length)


def _exchange(cache: LayerCache, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """Puts this call's keys and values in the cache, and returns all that it then holds."""
    stored, kv = cache.ssm_state, torch.stack([k, v], 2)
    require(positions < stored.shape[1], "lengths_per_sample reaches past max_seqlen")
    if cache.is_fresh:
        # A mask would not hide a NaN of an earlier sequence.
        stored.zero_()
    index = torch.arange(len(stored), device=kv.device)[:, None], positions
    if not torch.is_grad_enabled():
        return stored.index_put_(index, kv.to(stored.dtype))
    before = cache.read(stored)
    after = (stored.clone() if before is None else before).index_put(index, kv.to(stored.dtype))
    write_state(stored, after, k)
    return after
