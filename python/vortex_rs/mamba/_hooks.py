"""transformers' Mamba-2 mixers, computed by the kernels through each mixer's own hooks.

A hook is a function that a mixer calls, and that the `kernels` package can replace for that mixer
alone. Its replacement is the `forward` of a class here. Pickles name this module and its classes.
"""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import kernels
import torch
import transformers
from torch import Tensor, nn

from vortex_rs._scan_shapes import expect_shape
from vortex_rs._warn import warn
from vortex_rs.mamba._cache import can_step, continue_scan, convolve
from vortex_rs.mamba._packing import flags_in
from vortex_rs.torch import ssd_scan
from vortex_rs.torch._ops import SSD_STEP, SsdStepInputs

# Called on this in place of itself, a hook finds no replacement and runs transformers' function.
_UNHOOKED = nn.Module()
_MAMBA_SSM = "mamba_ssm.ops.triton.ssd_combined"


def _has_kernels(tensor: Tensor, package: str) -> bool:
    """transformers imports these packages if it can, and uses them on CUDA. It is asked at each
    call, since a model can move.
    """
    return tensor.is_cuda and package in sys.modules


class Convolution(nn.Module):
    def forward(
        self: Any,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Any:
        if state_idx or _has_kernels(hidden_states, "causal_conv1d"):
            given = conv1d, hidden_states, cache, layer_idx, activation, state_idx
            return type(self).forward(_UNHOOKED, *given, **kwargs)
        x = hidden_states.mT
        return convolve(conv1d, x, activation, flags_in(kwargs, x), cache, layer_idx).mT


class Scan(nn.Module):
    def forward(
        self: Any,
        module: Any,
        hidden_states: Tensor,
        B: Tensor,
        C: Tensor,
        dt: Tensor,
        cache: Any,
        **kwargs: Any,
    ) -> Any:
        if _has_kernels(hidden_states, _MAMBA_SSM):
            return type(self).forward(_UNHOOKED, module, hidden_states, B, C, dt, cache, **kwargs)
        flags, layer = flags_in(kwargs, hidden_states), module.layer_idx
        A = module.A_log.float().exp().neg()
        if can_step(hidden_states, flags, cache, layer):
            return _step(module, hidden_states, dt, A, B, C, cache.get_recurrent_state(layer))
        x = torch.unflatten(hidden_states, 2, (module.num_heads, module.head_dim))
        B, C = (torch.unflatten(each, 2, (module.n_groups, -1)) for each in (B, C))

        def scan(steps: slice, state: Tensor | None, is_decoding: bool) -> tuple[Tensor, Tensor]:
            return ssd_scan(
                x[:, steps],
                dt[:, steps],
                A,
                B[:, steps],
                C[:, steps],
                module.D,
                dt_bias=module.dt_bias,
                dt_softplus=True,
                # Neither transformers' decoding step nor mamba_ssm's has a limit.
                dt_limit=(0.0, torch.inf) if is_decoding else module.time_step_limit,
                initial_state=state,
                **flags.at(steps)._asdict(),
            )

        return continue_scan(scan, x.shape[1], cache, layer).flatten(2)


def _step(
    mixer: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> Tensor:
    batch, heads, head_dim, n = x.shape[0], mixer.num_heads, mixer.head_dim, mixer.ssm_state_size
    expect_shape("the cached state", state, "batch heads head_dim n", batch, heads, head_dim, n)
    inputs = SsdStepInputs(
        x=x.view(batch, heads, head_dim),
        state=state,
        dt=dt.view(batch, heads),
        A=A,
        B=B.view(batch, mixer.n_groups, n),
        C=C.view(batch, mixer.n_groups, n),
        D=mixer.D.unsqueeze(1).expand(heads, head_dim),
        dt_bias=mixer.dt_bias,
        dt_softplus=True,
    )
    return SSD_STEP(inputs).reshape(batch, 1, heads * head_dim)


class NotFused(nn.Module):
    """Declines the whole layer, which would skip any adapter on `out_proj`. Without mamba_ssm
    transformers' own function declines too, but refuses `seq_idx` first.
    """

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_kernels(args[0], _MAMBA_SSM):
            return type(self).forward(_UNHOOKED, *args, **kwargs)
        return None


_REPLACEMENTS: dict[str, type[nn.Module]] = {
    "causal_conv1d_forward": Convolution,
    "mamba2_scan_forward": Scan,
    "mamba_split_conv1d_scan_combined": NotFused,
}


@dataclass(frozen=True)
class Repository:
    """What `kernels` loads a replacement from."""

    kind: type[nn.Module]

    def load(self) -> type[nn.Module]:
        return self.kind


def replace_hooks(model: nn.Module, mixers: list[nn.Module]) -> None:
    """Changes nothing if it raises. A mixer that has other kernels already keeps them."""
    hooks = nn.ModuleList(hook for mixer in mixers if _is_free(mixer) for hook in _hooks_of(mixer))
    if not hooks:
        return
    mapping: Any = {name: {"cpu": Repository(kind)} for name, kind in _REPLACEMENTS.items()}
    # Given the model, `kernelize` would reset every hook that is not in the mapping. The device
    # only selects from the mapping.
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(hooks, mode=kernels.Mode.TRAINING, device="cpu")
    if not kernels.get_kernelized_layers(hooks).layers:
        raise RuntimeError(
            "the model is unchanged, because transformers' kernel hooks are switched off; "
            "unset DISABLE_KERNEL_MAPPING"
        )
    if getattr(model, "use_kernels", False):
        warn(
            "this model was loaded with use_kernels=True, so transformers resets its hooks when it "
            "changes between train() and eval(); call accelerate again after that"
        )


def _is_free(mixer: nn.Module) -> bool:
    taken = kernels.get_kernelized_layers(mixer).funcs.values()
    return all(isinstance(each.repo, Repository) for each in taken)


def _hooks_of(mixer: nn.Module) -> list[nn.Module]:
    found = {
        getattr(hook, "kernel_layer_name", None): hook
        for hook in getattr(mixer, "_kernel_funcs", {}).values()
    }
    for name, kind in _REPLACEMENTS.items():
        if name not in found:
            raise _changed(mixer, f"has no hook {name}")
        theirs = inspect.signature(type(found[name]).forward)
        if kind is NotFused:
            # It only passes its arguments on, but `kernels` compares signatures.
            kind.forward.__signature__ = theirs  # type: ignore[attr-defined]
        elif _outline(theirs) != _outline(inspect.signature(kind.forward)):
            names = ", ".join(list(theirs.parameters)[1:])
            raise _changed(mixer, f"has a hook {name} with other parameters ({names})")
    return [found[name] for name in _REPLACEMENTS]


def _outline(signature: inspect.Signature) -> list[tuple[Any, ...]]:
    return [(each.name, each.kind, each.default) for each in signature.parameters.values()]


def _changed(mixer: nn.Module, how: str) -> RuntimeError:
    return RuntimeError(
        f"the model is unchanged, because {type(mixer).__name__} in transformers "
        f"{transformers.__version__} {how}; vortex-rs expects the hooks of transformers 5.27, "
        "with the release of `kernels` that it requires"
    )
