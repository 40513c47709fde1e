"""Which backend a call takes, and by which route."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs import mamba
from vortex_rs.torch import VortexSSM, _backends, _ops, selective_scan, use_backend
from vortex_rs.torch._ops import SCAN, SSD
from vortex_rs.torch._ops.framework import modes
from vortex_rs.torch._ops.scan.cases import draw

ON_CUDA = types.SimpleNamespace(
    is_cpu=False, is_meta=False, is_cuda=True, device=torch.device("cuda"), dtype=torch.bfloat16
)


def chosen(backend="auto"):
    return _backends.choose(backend, torch.empty(0))


class Mixer(torch.nn.Module):
    def forward(self, x):
        u = mamba.causal_conv1d_fn(x, torch.linspace(-1, 1, 12).view(4, 3), activation="silu")
        A = -torch.linspace(0.1, 1, 8).view(4, 2)
        return mamba.selective_scan_fn(u, functional.softplus(x), A, u[:, :2], x[:, 2:], z=x)


def test_use_backend_nests_and_yields_to_a_named_backend():
    with use_backend("reference"):
        assert (chosen(), chosen("rust")) == ("reference", "rust")
        with pytest.raises(KeyError, match="rust"), use_backend("auto"):
            raise KeyError(chosen())
        assert chosen() == "reference"
    assert chosen() == "rust"
    with pytest.raises(ValueError, match="backend is 'cuda'"), use_backend("cuda"):
        pass


def test_use_backend_holds_for_one_thread():
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "rust"


@pytest.mark.slow
def test_a_compiled_layer_follows_use_backend():
    torch.compiler.reset()
    has_kernels = []

    def record(graph, _):
        return lambda *x: (has_kernels.append("vortex_rs" in graph.code), graph(*x))[1]

    layer, x = torch.compile(VortexSSM(4), backend=record, fullgraph=True), torch.randn(1, 2, 4)
    for backend in ("auto", "reference", "auto"):
        with use_backend(backend):
            layer(x)
    assert has_kernels == [True, False, True]


def test_a_gradient_penalty_through_the_stand_ins():
    x = torch.randn(1, 4, 3, dtype=torch.float64, requires_grad=True)
    with use_backend("reference"):
        assert torch.autograd.gradgradcheck(Mixer(), x)


@pytest.mark.slow
def test_an_export_for_other_runtimes_has_only_torchs_operators():
    x = torch.randn(1, 4, 3)
    with use_backend("reference"):
        program = torch.export.export(Mixer(), (x,))
    assert not any("vortex_rs" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(x), Mixer()(x))


@pytest.fixture
def probe(monkeypatch):
    """Stands in for a launch on a GPU."""
    pytest.importorskip("triton")
    from vortex_rs.torch._backends.triton import probe

    monkeypatch.setattr(probe, "run", lambda device: None)
    for name in ("_triton_works", "_warn_once"):
        monkeypatch.setattr(_backends, name, functools.cache(getattr(_backends, name).__wrapped__))
    return probe


@pytest.mark.filterwarnings("error")
def test_auto_on_cuda(probe):
    assert _backends.choose("auto", ON_CUDA) == "triton"
    wide = types.SimpleNamespace(**vars(ON_CUDA) | {"dtype": torch.float64})
    assert _backends.choose("auto", wide, SCAN.backends) == "reference"
    assert {_backends.choose("auto", x, SSD.backends) for x in (ON_CUDA, wide)} == {"chunked"}


@pytest.mark.parametrize("cause", ["ROCm", "no C compiler", "not installed"])
def test_auto_warns_once_where_triton_cannot_run(probe, monkeypatch, cause):
    def fail(device):
        raise RuntimeError(cause)

    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    elif cause == "not installed":
        monkeypatch.setattr(_backends, "_HAS_TRITON", False)
    else:
        monkeypatch.setattr(probe, "run", fail)
    second = types.SimpleNamespace(**vars(ON_CUDA) | {"device": torch.device("cuda", 1)})
    with pytest.warns(UserWarning, match=f"slow reference backend.*{cause}") as caught:
        found = {_backends.choose("auto", x, SCAN.backends) for x in (ON_CUDA, ON_CUDA, second)}
    assert found == {"reference"}
    assert len(caught) == 1


@pytest.mark.parametrize(
    "missing",
    [
        None,
        "_current_level",
        "_len_torch_dispatch_stack",
        "_are_functorch_transforms_active",
        "_get_tracing_state",
    ],
)
def test_without_a_private_name_of_torch_calls_take_the_dispatcher(monkeypatch, missing):
    class Without:
        def __init__(self, module):
            self.module = module

        def __getattr__(self, name):
            if name == missing:
                raise AttributeError(name)
            return Without(torch._C) if name == "_C" else getattr(self.module, name)

    arguments, calls, op = draw((1, 3, 2), 2), [], _ops.SCAN.op

    def total(A):
        return selective_scan(**arguments | {"A": A})[0].sum()

    A = arguments["A"]
    want, gradient = total(A), torch.func.grad(total)(A)
    monkeypatch.setattr(modes, "torch", Without(torch))
    monkeypatch.setattr(modes, "forward_ad", Without(modes.forward_ad))
    monkeypatch.setattr(_ops.SCAN, "op", lambda *x: (calls.append(x), op(*x))[1])
    with torch.no_grad():
        assert total(A) == want
    assert len(calls) == (missing is not None)
    assert_near(torch.func.grad(total)(A), gradient)
    assert_near(torch.func.jacfwd(total)(A), gradient)
