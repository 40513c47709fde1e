"""What `Mamba` and `Mamba2` share: the outer projections, the convolution and `step`."""

from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core.shapes import expect_axes, expect_shape
from vortex_rs.mamba._documents import SequenceMasks
from vortex_rs.mamba._mixer_ops import SILU, step_conv
from vortex_rs.mamba._nn import gated_norm
from vortex_rs.mamba._nn.states import LayerCache, states_for, write_state
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import can_bypass_dispatcher, check_tensors, is_hooked, state_dtype
from vortex_rs.torch._submodules import convolve, is_plain_silu, refresh_pruned

# About how many values a temporary holds, where a long input is taken in pieces.
_VALUES_PER_PIECE = 3 << 18
_STOCK_SUBMODULES = (nn.Linear, nn.Conv1d, nn.SiLU, gated_norm.RMSNorm)


class Mixer(nn.Module):
    d_model: int
    d_inner: int
    d_conv: int
    activation: str
    layer_idx: int | None
    in_proj: nn.Linear
    conv1d: nn.Conv1d
    act: nn.Module
    out_proj: nn.Linear

    def _state_sizes(self) -> dict[str, int]:
        """The axes of `ssm_state` after the batch."""
        raise NotImplementedError

    def _inner(self, projected: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        """Everything between the outer two projections."""
        raise NotImplementedError

    def _mix(self, hidden_states: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        x = project(self.in_proj, hidden_states)
        steps = self._piece_length(x) if cache is None and masks.reset is None else None
        x = self._inner(x, masks, cache) if steps is None else self._in_pieces(x, steps)
        out: Tensor = project(self.out_proj, x)
        return out

    def _piece_length(self, x: Tensor) -> int | None:
        """How many steps of a long input to take at a time, or None to take it whole.

        A whole sequence's temporaries are so large that malloc often unmaps them after each call,
        and faulting them in again takes as long as the scan. Small ones are reused.
        """
        if not x.is_cpu or torch.is_grad_enabled() or not can_bypass_dispatcher([x]):
            return None
        steps = 64 * max(1, _VALUES_PER_PIECE // max(1, 64 * x.shape[0] * self.d_inner))
        if x.shape[1] < 2 * steps:
            return None
        # A forward hook or a replaced submodule must see the whole sequence in one call.
        for name, module in self.named_children():
            is_outer = name in ("in_proj", "out_proj")
            if not is_outer and (type(module) not in _STOCK_SUBMODULES or is_hooked(module)):
                return None
        return steps

    def _in_pieces(self, x: Tensor, steps: int) -> Tensor:
        cache = LayerCache(*Mixer.allocate_inference_cache(self, x.shape[0], 0, state_dtype(x)))
        y = x.new_empty(*x.shape[:2], self.d_inner)
        for piece, target in zip(x.split(steps, 1), y.split(steps, 1), strict=True):
            target.copy_(self._inner(piece, SequenceMasks(), cache))
        return y

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues from the states, and updates them in place.

        Args:
            hidden_states: (batch, length, d_model), usually with a length of 1.
            conv_state, ssm_state: As `allocate_inference_cache` gives them.

        Returns:
            The output, in the shape of `hidden_states`, and the two states.
        """
        self._check_input("hidden_states", hidden_states)
        refresh_pruned(self)
        cache = LayerCache(conv_state, ssm_state)
        self._check_cache(cache, hidden_states, hidden_states.shape[0])
        return self._mix(hidden_states, SequenceMasks(), cache), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeros for `(conv_state, ssm_state)`, whose sizes do not depend on `max_seqlen`.

        `conv_state` holds the convolution's last d_conv inputs, by default in the weights' dtype.
        `ssm_state` is by default at least float32: in half precision, a state that decays slowly
        would round its small updates away.
        """
        taps = self.conv1d.weight
        shape = (batch_size, taps.shape[0], self.d_conv)
        # After `fully_shard`, `taps.new_zeros` would be a distributed tensor.
        conv_state = torch.zeros(shape, dtype=dtype or taps.dtype, device=taps.device)
        sizes = (batch_size, *self._state_sizes().values())
        return conv_state, conv_state.new_zeros(sizes, dtype=dtype or state_dtype(conv_state))

    # Subclasses written for mamba_ssm call this.
    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        conv_state, ssm_state = states_for(self, inference_params, batch_size)
        if initialize_states:
            conv_state.zero_()
            ssm_state.zero_()
        return conv_state, ssm_state

    def _cache_in(self, inference_params: Any, x: Tensor, batch: int) -> LayerCache:
        states = self._get_states_from_cache(inference_params, batch)
        cache = LayerCache(*states, is_fresh=not inference_params.seqlen_offset > 0)
        # One prompt may fill the states of a whole batch.
        self._check_cache(cache, x, len(states[0]) if cache.is_fresh and batch == 1 else batch)
        return cache

    def _check_input(self, name: str, x: Tensor) -> None:
        check_tensors({name: x})
        expect_axes(name, x, "batch length d_model")
        width = getattr(self.in_proj, "in_features", self.d_model)
        expect_shape(name, x, "batch length d_model", *x.shape[:2], width)

    def _check_cache(self, cache: LayerCache, x: Tensor, batch: int) -> None:
        check_tensors({"the input": x, "conv_state": cache[0], "ssm_state": cache[1]})
        channels, sizes = self.conv1d.weight.shape[0], self._state_sizes()
        expect_shape("conv_state", cache[0], "batch channels d_conv", batch, channels, self.d_conv)
        expect_shape("ssm_state", cache[1], f"batch {' '.join(sizes)}", batch, *sizes.values())

    def _convolve(self, x: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        if self.activation not in SILU:
            raise NotImplementedError(f"activation is {self.activation!r}; expected 'silu'")
        is_fused = is_plain_silu(self.act)
        if cache is None:
            u = convolve(self.conv1d, x, None, *masks, silu=is_fused).y
        elif cache.can_step(x, masks):
            u = step_conv(self.conv1d, x, cache.conv_state, is_fused)
        else:
            # The cache holds one input more than the convolution needs. The final state has the
            # length of `history`, so a fresh cache needs a history too.
            history = cache.read(cache.conv_state)
            if history is None:
                history = x.new_zeros(x.shape[0], *cache.conv_state.shape[1:])
            u, history = convolve(self.conv1d, x, history, *masks, silu=is_fused)
            write_state(cache.conv_state, history, u)
        return u if is_fused else self.act(u)
