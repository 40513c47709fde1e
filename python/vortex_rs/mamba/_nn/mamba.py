"""mamba_ssm's first-generation layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs._core import checks
from vortex_rs._core.shapes import MAX_N
from vortex_rs.mamba._documents import SequenceMasks
from vortex_rs.mamba._mixer_ops import SILU, project_delta, step_scan
from vortex_rs.mamba._nn.mixer import Mixer
from vortex_rs.mamba._nn.parameters import (
    depthwise,
    draw_dt_bias,
    inner_width,
    without_weight_decay,
)
from vortex_rs.mamba._nn.states import LayerCache, write_state
from vortex_rs.torch import _fused_decode
from vortex_rs.torch._linear import project
from vortex_rs.torch._ops import SCAN, ScanInputs, state_dtype

_FORK_OPTIONS = ("bimamba", "bimamba_type", "if_devide_out", "if_divide_out", "init_layer_scale")


class Mamba(Mixer):
    """`mamba_ssm.Mamba`, with the same parameters, initial values and results, on any device.

    Args:
        d_model: The width of the input and the output.
        d_state: States per channel, up to 1,024.
        d_conv: Taps of the convolution.
        expand: The scan has `d_inner = expand · d_model` channels.
        dt_rank: The rank of delta's projection; "auto" is d_model / 16, rounded up.
        dt_min, dt_max, dt_init_floor: The range of the initial step sizes, and a floor under them.
        dt_init, dt_scale: Whether delta's weights start "random" or "constant", and their scale.
        conv_bias, bias: Whether the convolution, and the outer two projections, have a bias.
        use_fast_path: It chooses among the original's kernels, and changes nothing here.
        layer_idx: The layer's key in `inference_params`.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **refused: Any,
    ) -> None:
        super().__init__()
        _refuse_options(refused)
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(f"dt_init is {dt_init!r}; expected 'random' or 'constant'")
        self.d_model = d_model = checks.integer("d_model", d_model, 1)
        self.d_state = n = checks.integer("d_state", d_state, 1, MAX_N)
        self.d_conv = checks.integer("d_conv", d_conv, 1)
        self.d_inner = dim = inner_width(d_model, expand)
        dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.dt_rank = rank = checks.integer("dt_rank", dt_rank, 1)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx

        # Random numbers are drawn in the original's order, so that a seed gives the same weights.
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * dim, bias, **factory_kwargs)
        self.conv1d = depthwise(dim, self.d_conv, conv_bias, **factory_kwargs)
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj = nn.Linear(dim, rank + 2 * n, bias=False, **factory_kwargs)
        self.dt_proj = nn.Linear(rank, dim, **factory_kwargs)
        with torch.no_grad():
            weight, scale = self.dt_proj.weight, rank**-0.5 * checks.finite("dt_scale", dt_scale)
            if dt_init == "random":
                weight.uniform_(-scale, scale)
            else:
                weight.fill_(scale)
            self.dt_proj.bias.copy_(
                draw_dt_bias(dim, dt_min, dt_max, dt_init_floor, **factory_kwargs)
            )
        # `init_weights` zeroes every bias that lacks this attribute.
        vars(self.dt_proj.bias)["_no_reinit"] = True
        rates = torch.arange(1, n + 1, dtype=torch.float32, device=device)
        self.A_log = without_weight_decay(rates.repeat(dim, 1).log())
        self.D = without_weight_decay(torch.ones(dim, device=device))
        self.out_proj = nn.Linear(dim, d_model, bias, **factory_kwargs)

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        """Maps (batch, length, d_model) to the same shape. With an `InferenceParams`, any split of
        a sequence over several calls gives the same result.
        """
        self._check_input("hidden_states", hidden_states)
        cache = None
        if inference_params is not None:
            cache = self._cache_in(inference_params, hidden_states, hidden_states.shape[0])
        return self._mix(hidden_states, SequenceMasks(), cache)

    def _state_sizes(self) -> dict[str, int]:
        return {"d_inner": self.d_inner, "d_state": self.d_state}

    def _mix(self, hidden_states: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        x = hidden_states
        is_token = (
            cache is not None and _fused_decode.is_eligible(x, 3) and cache.can_step(x, masks)
        )
        if cache is not None and is_token and self.activation in SILU:
            states = _fused_decode.States(cache.conv_state, cache.ssm_state)
            y = _fused_decode.mamba(self, self.A_log, _fused_decode.MAMBA, x, states)
            if y is not None:
                return y
        return super()._mix(x, masks, cache)

    def _inner(self, projected: Tensor, masks: SequenceMasks, cache: LayerCache | None) -> Tensor:
        x, z = projected.chunk(2, -1)
        u, n = self._convolve(x, masks, cache), self.d_state
        low_rank, B, C = project(self.x_proj, u).split([self.dt_rank, n, n], -1)
        delta, bias = project_delta(self.dt_proj, low_rank)
        A, B, C = self.A_log.to(state_dtype(u)).exp().neg(), B.unsqueeze(2), C.unsqueeze(2)
        inputs = ScanInputs(u, delta, A, B, C, self.D, z, delta_bias=bias, delta_softplus=True)
        if cache is None:
            return SCAN(inputs).y
        if cache.can_step(x, masks):
            return step_scan(inputs, cache.ssm_state)
        y, state = SCAN(inputs._replace(initial_state=cache.read(cache.ssm_state)))
        write_state(cache.ssm_state, state, y)
        return y


def _refuse_options(options: dict[str, Any]) -> None:
    for name in options:
        if name in _FORK_OPTIONS:
            raise NotImplementedError(
                f"{name} is an option of Vim's bidirectional fork of mamba_ssm; put the folder "
                "that holds the fork's mamba_ssm on PYTHONPATH, and use `vortex-rs run`"
            )
        raise TypeError(f"Mamba got an unexpected keyword argument {name!r}")
