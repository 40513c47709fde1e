"""Fixtures that run a test on each backend. A new backend is one more entry in `VARIANTS`."""

import dataclasses

import pytest
import torch
from hypothesis import settings

from vortex_rs import _native
from vortex_rs.torch import VortexSSM, _backends, delta_rule, selective_scan, ssd_scan, use_backend
from vortex_rs.torch._ops import SCAN

# Each variant is a backend, and the environment that selects one of its code paths.
VARIANTS = {
    "reference": ("reference", {}),
    **{f"rust-{isa}": ("rust", {"VORTEX_RS_ISA": isa}) for isa in _native.available_isas()},
    "triton-whole": ("triton", {"VORTEX_RS_SEGMENTS": "1"}),
    "triton-segments": ("triton", {"VORTEX_RS_SEGMENTS": "3"}),
    "chunked": ("chunked", {}),
}


def variant_names(operator):
    """Only an operator with checkpoints splits time into segments on a GPU."""
    names = [name for name, (backend, _) in VARIANTS.items() if backend in operator.backends]
    has_segments = getattr(operator, "checkpoint_axes", ())
    return [name for name in names if has_segments or name != "triton-segments"]


def variants_of(operator):
    """Points the `variant` fixture at another operator than the selective scan."""
    return pytest.mark.parametrize("variant", variant_names(operator), indirect=True)


RUST_VARIANTS = [name for name, (backend, _) in VARIANTS.items() if backend == "rust"]
rust_variants = pytest.mark.parametrize("variant", RUST_VARIANTS, indirect=True)


def slow_unless_default(variant):
    """Marks that leave a variant out of `make quick`, unless this CPU would choose it."""
    return () if variant == f"rust-{_native.isa()}" else pytest.mark.slow


needs_eager_fallback = pytest.mark.skipif(
    torch.__version__.startswith("2.11."),
    reason="torch 2.11 raises where later releases leave a transform uncompiled",
)


def backends_of(operator):
    return pytest.mark.parametrize("backend", operator.backends, indirect=True)


@dataclasses.dataclass
class Backend:
    name: str
    device: str

    @property
    def interpreted(self):
        return (self.name, self.device) == ("triton", "cpu")

    def examples(self, count):
        """Settings for hypothesis. Triton's interpreter takes seconds for each example."""
        return settings(max_examples=count // 4 + 1 if self.interpreted else count)

    def need(self, dtype):
        if reason := _backends.unavailable_reason(self.name, self.device, dtype):
            pytest.skip(reason)

    def put(self, value):
        if isinstance(value, dict):
            return {name: self.put(each) for name, each in value.items()}
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def scan(self, *args, **kwargs):
        return selective_scan(*map(self.put, args), **self.put(kwargs), backend=self.name)

    def ssd(self, *args, **kwargs):
        return ssd_scan(*map(self.put, args), **self.put(kwargs), backend=self.name)

    def delta(self, *args, **kwargs):
        return delta_rule(*map(self.put, args), **self.put(kwargs), backend=self.name)

    def layer(self, *args, stable=False, **kwargs):
        """With weights large enough that the scan matters."""
        torch.manual_seed(0)
        layer = VortexSSM(*args, **kwargs, stable=stable, backend=self.name)
        with torch.no_grad():
            for name, parameter in layer.named_parameters():
                if name == "A_log":
                    parameter.copy_(-(10 ** parameter.uniform_(-3, 1)))
                elif name != "log_neg_A":
                    parameter.normal_(0, parameter.shape[-1] ** -0.5)
        return layer.to(self.device)


def _backend(name):
    found = Backend(name, _backends.device_for(name))
    found.need(torch.float32)
    return found


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if Backend("triton", _backends.device_for("triton")).interpreted and _backends._HAS_TRITON:
            from tests.interpreter import speed_up

            speed_up(patch)
        yield


@pytest.fixture(params=variant_names(SCAN))
def variant(request, monkeypatch):
    """Every code path of every backend: for tests of the numbers."""
    name, environment = VARIANTS[request.param]
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    return _backend(name)


@pytest.fixture(params=SCAN.backends)
def backend(request):
    return _backend(request.param)


@pytest.fixture
def auto(kernel):
    """For code that has no `backend` argument: makes "auto" choose each kernel in turn."""
    with use_backend(kernel.name):
        yield kernel


@pytest.fixture(params=[name for name in SCAN.backends if name != "reference"])
def kernel(request):
    """The backends that are custom operators."""
    return _backend(request.param)
