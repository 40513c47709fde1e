"""The `VortexSSM` layer."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core import checks
from vortex_rs._core.shapes import MAX_N, expect_axes, expect_shape
from vortex_rs._migrations.layer import layer_state
from vortex_rs.torch import _backends, _fused_decode
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import SCAN, ScanInputs, check_tensors, state_dtype
from vortex_rs.torch._state import SSMState
from vortex_rs.torch._submodules import convolve, refresh_pruned

State = SSMState | Tensor | None


class VortexSSM(nn.Module):
    """A Mamba-options layer: a projection, a causal convolution, a gated scan and a projection.

    Args:
        d_model: The width of the input and the output.
        d_state: States per channel, up to 1,024.
        d_conv: Taps of the convolution.
        expand: The scan has `d_inner = d_model · expand` channels.
        dt_rank: The rank of delta's projection; by default `max(1, d_model // 16)`.
        stable: If true, A is `−exp(log_neg_A)`, and starts with long memory. If false, the
            parameter `A_log` is A itself, which can train to above zero, where long sequences
            overflow. With None, a new layer is stable, and `load_state_dict` switches it to
            whichever of the two the checkpoint holds.
        backend: As in `selective_scan`.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        dt_rank: int | None = None,
        *,
        stable: bool | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = checks.integer("d_model", d_model, 1)
        self.d_state = checks.integer("d_state", d_state, 1, MAX_N)
        self.d_conv = checks.integer("d_conv", d_conv, 1)
        self.expand = checks.integer("expand", expand, 1)
        rank = max(1, self.d_model // 16) if dt_rank is None else dt_rank
        self.dt_rank = checks.integer("dt_rank", rank, 1)
        self.d_inner = inner = self.d_model * self.expand
        self._follows_checkpoint = stable is None
        self.stable, self.backend = stable is None or bool(stable), _backends.check_name(backend)

        where: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias=False, **where)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=False, **where
        )
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, bias=False, **where)
        self.dt_proj = nn.Linear(rank, inner, **where)
        if self.stable:
            self.log_neg_A = nn.Parameter(torch.empty(inner, d_state, **where))
        else:
            self.A_log = nn.Parameter(torch.empty(inner, d_state, **where))
        self.D = nn.Parameter(torch.empty(inner, **where))
        self.out_proj = nn.Linear(inner, d_model, bias=False, **where)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(layer_state(state))  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises every parameter again, which is needed after `to_empty`."""
        self.dt_proj.reset_parameters()
        for module in (self.in_proj, self.conv1d, self.x_proj, self.dt_proj, self.out_proj):
            module.weight.normal_(0, 0.02)
        self.D.normal_(0, 0.1)
        if self.stable:
            # dt starts near ln 2, so a channel's half-lives run from 1,000 tokens down to 1.
            _fill_rows(self.log_neg_A, torch.linspace(math.log(1e-3), 0, self.d_state))
        else:
            self.A_log.normal_(-4, 0.5)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own, other = ("log_neg_A", "A_log") if self.stable else ("A_log", "log_neg_A")
        is_other_mode = prefix + other in state_dict and prefix + own not in state_dict
        if self._follows_checkpoint and is_other_mode:
            self._switch_mode(own, other, state_dict[prefix + other])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _switch_mode(self, old: str, new: str, stored: Tensor) -> None:
        """Renames A's parameter. The object and its position stay, as optimizers rely on both."""
        parameter = self._parameters.get(old)
        if type(parameter) is not nn.Parameter:
            raise RuntimeError(
                f"the checkpoint has {new}, but this layer's {old} is sharded, pruned or "
                f"parametrized, and so cannot be renamed; load the checkpoint first, or make the "
                f"layer with stable={not self.stable}"
            )
        # On a mismatch torch would not copy, and the old values would be read in the new mode.
        expect_shape(f"the checkpoint's {new}", stored, "d_inner d_state", *parameter.shape)
        renamed = {new if name == old else name: each for name, each in self._parameters.items()}
        self._parameters.clear()
        self._parameters.update(renamed)
        self.stable = not self.stable

    def extra_repr(self) -> str:
        names = ("d_model", "d_state", "d_conv", "expand", "dt_rank", "stable", "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(
        self,
        x: Tensor,
        state: State = None,
        return_state: bool = False,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> Any:
        """Runs the layer over sequences. Any split into chunks gives the same result.

        Args:
            x: (batch, length, d_model).
            state: An `SSMState`, a bare (batch, d_inner, d_state) scan state with an empty
                convolution history, or None. It is never changed.
            mask: bool (batch, length). False marks padding, which gives 0 and affects nothing.
            reset: bool (batch, length). True starts a new document at that step.

        Returns:
            y in the shape of `x`, or `(y, state)` if `return_state`.
        """
        check_tensors({"x": x}, mask=mask, reset=reset)
        expect_axes("x", x, "batch length d_model")
        batch, length, _ = x.shape
        expect_shape("x", x, "batch length d_model", batch, length, self.d_model)
        expect_shape("mask", mask, "batch length", batch, length)
        expect_shape("reset", reset, "batch length", batch, length)
        if mask is not None:
            # Padding may hold NaN, which would reach the gradient of the projection.
            x = torch.where(mask[..., None], x, 0)
        y, state = self._run(x, state, reset, mask)
        return (y, state) if return_state else y

    def step(self, x_t: Tensor, state: State = None) -> tuple[Tensor, SSMState]:
        """Runs one token, (batch, d_model). Gives its output, in that shape, and the next state."""
        refresh_pruned(self)
        if _fused_decode.is_eligible(x_t, 2, self.backend) and (
            found := self._fused_step(x_t, state)
        ):
            return found
        check_tensors({"x_t": x_t})
        expect_axes("x_t", x_t, "batch d_model")
        expect_shape("x_t", x_t, "batch d_model", x_t.shape[0], self.d_model)
        return self._run(x_t, state, None, None)

    def _fused_step(self, x: Tensor, state: State) -> tuple[Tensor, SSMState] | None:
        if type(state) is not SSMState:
            return None
        sizes = x.shape[0], self.d_inner
        scan = x.new_empty((*sizes, self.d_state), dtype=state_dtype(x))
        history = x.new_empty((*sizes, self.d_conv - 1))
        options = _fused_decode.LayerOptions(A_is_log=self.stable, scale_input=False, silu=False)
        A = self.log_neg_A if self.stable else self.A_log
        y = _fused_decode.mamba(
            self, A, options, x, _fused_decode.States(state.conv, state.scan, history, scan)
        )
        return None if y is None else (y, SSMState(scan, history))

    def _run(
        self, x: Tensor, state: State, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, SSMState]:
        """`x` is (batch, length, d_model), or (batch, d_model) for one step. A step's projections
        are kept two-dimensional, because torch has a faster path for that.
        """
        scan, history = self._unpack(state, x)
        (*steps, _), n = x.shape, self.d_state
        batch, length = steps[0], steps[1] if len(steps) == 2 else 1
        xz = project(self.in_proj, x, self.backend)
        x, z = xz.reshape(batch, length, 2, self.d_inner).unbind(2)
        u, history = convolve(self.conv1d, x, history, reset, mask, backend=self.backend)
        mixed = project(self.x_proj, u.view(*steps, self.d_inner), self.backend)
        mixed = mixed.reshape(batch, length, 1, self.dt_rank + 2 * n)
        low_rank, B, C = mixed.split_with_sizes((self.dt_rank, n, n), -1)
        delta = project(self.dt_proj, low_rank.view(*steps, self.dt_rank), self.backend).view_as(u)
        A = -self.log_neg_A.to(state_dtype(u)).exp() if self.stable else self.A_log
        inputs = ScanInputs(
            u,
            delta,
            A,
            B,
            C,
            D=self.D,
            z=z,
            initial_state=scan,
            reset=reset,
            mask=mask,
            delta_softplus=True,
            scale_input=False,
        )
        y, scan = SCAN(inputs, self.backend)
        y = project(self.out_proj, y.view(*steps, self.d_inner), self.backend)
        return y, SSMState(scan, history)

    def _unpack(self, state: State, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if state is None:
            return None, None
        if not isinstance(state, Tensor) and not (isinstance(state, tuple) and len(state) == 2):
            kind = type(state).__name__
            raise TypeError(f"state is a {kind}; expected an SSMState, a tensor or None")
        scan, history = (state, None) if isinstance(state, Tensor) else state
        check_tensors({"x": x, "state": scan}, **{"state.conv": history})
        sizes = x.shape[0], self.d_inner
        expect_shape("state", scan, "batch d_inner d_state", *sizes, self.d_state)
        expect_shape("state.conv", history, "batch d_inner d_conv-1", *sizes, self.d_conv - 1)
        return scan, history


def _fill_rows(parameter: Tensor, row: Tensor) -> None:
    """After `fully_shard` the parameter is a DTensor, and `copy_` needs a DTensor source."""
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(parameter, distributed.DTensor):
        row = distributed.DTensor.from_local(row, parameter.device_mesh)
    parameter.copy_(row)


# Pickles name the public module, so that they outlive any move of this file.
VortexSSM.__module__ = "vortex_rs.torch"
