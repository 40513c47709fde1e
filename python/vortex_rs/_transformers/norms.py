"""The RMS norms of transformers' state-space families, as subclasses that use the kernel on a CPU.

The gated ones have no hook. Pickles name this module and its classes, which are made on demand so
that only the family in use is imported.
"""

import copy
import functools
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from vortex_rs.torch._ops import NORM, NormInputs

_FAMILIES = {
    "Mamba": "mamba",
    "FalconMamba": "falcon_mamba",
    "Jamba": "jamba",
    "Zamba": "zamba",
    "Mamba2": "mamba2",
    "Bamba": "bamba",
    "FalconH1": "falcon_h1",
    "GraniteMoeHybrid": "granitemoehybrid",
    "NemotronH": "nemotron_h",
    "Zamba2": "zamba2",
}
_MODULES = {
    f"{family}RMSNorm{ending}": f"transformers.models.{folder}.modeling_{folder}"
    for family, folder in _FAMILIES.items()
    for ending in ("", "Gated")
}


def _normalise(norm: Any, x: Tensor, gate: Tensor | None) -> Tensor:
    dim = x.shape[-1]
    options = vars(norm)
    size = options.get("group_size") or dim // options.get("n_groups", 1)
    shape, given = (dim // size, size), x.shape
    # One token in one group has the right shape already, and to decoding every view counts.
    if is_reshaped := given[1:] != shape:
        x, gate = x.reshape(-1, *shape), None if gate is None else gate.reshape(-1, *shape)
    gates_last = options.get("norm_before_gate", False)
    y = NORM(NormInputs(x, norm.weight.view(shape), gate, norm.variance_epsilon, gates_last)).y
    return y.view(given) if is_reshaped else y


def _kernel_applies(norm: Any, x: Tensor, gate: Tensor | None) -> bool:
    weight = norm.weight
    if not (x.is_cpu and weight.is_cpu and type(weight) in (Tensor, nn.Parameter)):
        return False
    if gate is not None:
        return bool(gate.is_cpu and gate.shape == x.shape and weight.shape == x.shape[-1:])
    # A wider weight widens transformers' result. A mixer narrows that again, but others may not.
    return bool(weight.shape == x.shape[-1:] and x.dtype in (weight.dtype, torch.float32))


@functools.cache
def _subclass(name: str) -> type[nn.Module]:
    base = getattr(importlib.import_module(_MODULES[name]), name)

    def forward(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        if _kernel_applies(norm, hidden_states, gate):
            return _normalise(norm, hidden_states, gate)
        return base.forward(norm, hidden_states, *([] if gate is None else [gate]))

    return type(name, (base,), {"forward": forward, "__module__": __name__})


def __getattr__(name: str) -> type[nn.Module]:
    if name not in _MODULES:
        raise AttributeError(name)
    return _subclass(name)


def faster(kind: type[Any], norm: nn.Module) -> type[nn.Module] | None:
    """The subclass for a norm of this class, if there is one and it computes the same."""
    if _MODULES.get(kind.__name__) != kind.__module__:
        return None
    probe: Any = copy.copy(norm)
    try:
        ramp = torch.arange(1, probe.weight.numel() + 1, dtype=torch.float32, device="cpu")
        vars(probe)["_parameters"] = {"weight": ramp.cos()}
        x = (ramp.sin() * ramp / len(ramp))[None, None]
        gate = [x.flip(2) * 3] if kind.__name__.endswith("Gated") else []
        ours = _subclass(kind.__name__)
        agree = torch.allclose(ours.forward(probe, x, *gate), kind.forward(probe, x, *gate), 1e-4)
    except (AttributeError, TypeError):  # Another release of transformers has changed it.
        return None
    return ours if agree else None
