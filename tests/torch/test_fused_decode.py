"""One token through a whole layer in one native call, and the cases that must not take it."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.backends import rust_variants
from tests.checks import assert_near
from vortex_rs import _native
from vortex_rs.mamba import Mamba, Mamba2
from vortex_rs.torch import SSMState, VortexSSM, _fused_decode, use_backend

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# Each of four projections rounds, where a scan rounds once.
LIMITS = {torch.float64: 1e-12, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """What the native call answered, each time that it was asked."""
    answers = []

    def record(real, *arguments):
        answers.append(real(*arguments))
        return answers[-1]

    for name in ("mamba_token", "mamba2_token", "delta_token"):
        monkeypatch.setattr(_native, name, functools.partial(record, getattr(_native, name)))
    torch.manual_seed(0)
    with torch.no_grad():
        yield answers


def usual_path():
    return mock.patch.object(_fused_decode, "MAX_BATCH", 0)


def assert_close(got, want, dtype):
    assert got.dtype == want.dtype or want.dtype == torch.float64
    assert (got - want).abs().max() <= LIMITS[dtype] * want.abs().max()


@rust_variants
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "width", "n", "taps"), [(1, 64, 16, 4), (7, 19, 5, 3), (2, 1, 1, 1)]
)
@pytest.mark.parametrize("stable", [False, True])
def test_steps_match_a_whole_pass_in_float64(variant, taken, dtype, batch, width, n, taps, stable):
    layer = variant.layer(width, n, taps, stable=stable).to(dtype)
    x = torch.randn(batch, 6, width).to(dtype)
    exact = copy.deepcopy(layer).double()
    exact.backend = "reference"
    want, last = exact(x.double(), return_state=True)
    state, ys = layer(x[:, :2], return_state=True)[1], []
    for token in x.unbind(1)[2:]:
        given, before = state, state.clone()
        y, state = layer.step(token, given)
        assert all(map(torch.equal, given, before))
        ys.append(y)
    assert taken == [True] * 4
    assert_close(torch.stack(ys, 1), want[:, 2:], dtype)
    assert_close(state.scan, last.scan, dtype)
    assert [(each.dtype, each.shape) for each in state] == [(e.dtype, e.shape) for e in before]


@rust_variants
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Mamba(36, 9, bias=True),
        lambda: Mamba2(36, 19, headdim=9, ngroups=2, bias=True, dt_limit=(0.02, 0.05)),
        lambda: Mamba2(36, 5, headdim=4, D_has_hdim=True, norm_before_gate=True, conv_bias=False),
    ],
)
def test_mamba_updates_its_states_in_place(variant, taken, dtype, make):
    layer, x = make().to(dtype), torch.randn(3, 1, 36).to(dtype)
    for parameter in layer.parameters():
        parameter.mul_(torch.rand_like(parameter) + 0.5)
    ours = [each.normal_() for each in layer.allocate_inference_cache(3, 0)]
    theirs, version = [each.clone() for each in ours], ours[1]._version
    with usual_path():
        want = layer.step(x, *theirs)
    for got, each in zip(layer.step(x, *ours), want, strict=True):
        assert_close(got, each, dtype)
    assert taken == [True]
    assert ours[1]._version > version


@pytest.mark.parametrize("family", ["mamba", "mamba2", "nemotron", "qwen3_5", "olmo"])
def test_an_accelerated_model_decodes_with_it(taken, family):
    pytest.importorskip("transformers")
    from tests.transformers.families import build
    from vortex_rs.mamba import accelerate

    stock = build(family).eval()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([[3, 4, 5], [9, 8, 7]])
    got, want = (
        each.generate(ids, **options) for each in (accelerate(copy.deepcopy(stock)), stock)
    )
    assert taken == [True] * 3 * sum(hasattr(each, "A_log") for each in stock.modules())
    assert_near(torch.stack(got.logits), torch.stack(want.logits))


def test_the_same_bits_for_any_threads_and_batch(taken):
    layer, x = VortexSSM(256, stable=True), torch.randn(5, 256)
    state = layer.step(x)[1]
    with mock.patch("vortex_rs._core.threads._chosen", 1):
        want = layer.step(x[3:4], SSMState(*(each[3:4] for each in state)))[0]
    with mock.patch("vortex_rs._core.threads._chosen", 3):
        assert torch.equal(layer.step(x, state)[0][3:4], want)
    assert taken == [True, True]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        found = function(*args, **kwargs or {})
        return 2 * found if function is nn.functional.linear else found


def subclass(layer):
    layer.x_proj.__class__ = Doubled


def patched(layer):
    layer.out_proj.forward = lambda x: 2 * x[:, :8]


def transposed(layer):
    layer.in_proj.weight.data = layer.in_proj.weight.data.T.contiguous().T


def parametrised(layer):
    nn.utils.parametrizations.weight_norm(layer.x_proj)


CHANGES = {
    "hook": lambda layer: layer.dt_proj.register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda layer: layer.in_proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "global hook": lambda _: nn.modules.module.register_module_forward_hook(lambda _, __, y: 2 * y),
    "function mode": lambda _: DoubledProducts(),
    "autocast": lambda _: torch.autocast("cpu"),
    "gradients": lambda _: torch.enable_grad(),
    "reference": lambda _: use_backend("reference"),
    "parametrised": parametrised,
    "subclass": subclass,
    "patched": patched,
    "transposed": transposed,
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_could_tell_gets_the_usual_path(taken, change):
    layer, x = VortexSSM(8), torch.randn(2, 8)
    state = layer.step(x)[1]
    with CHANGES[change](layer) or torch.no_grad():
        got = layer.step(x, state)[0]
        with usual_path():
            assert torch.equal(got, layer.step(x, state)[0])
    assert not any(taken)


def test_faults_are_named_as_usual_and_change_nothing(taken):
    layer, x = VortexSSM(8), torch.randn(2, 8)
    state = layer.step(x)[1]
    freed = state.clone()
    freed.scan.untyped_storage().resize_(0)
    faults = {
        "x_t has shape": (x[:, :7], state),
        "x_t has dtype": (x.long(), state),
        "state has shape": (x[:1], state),
        "state.conv has shape": (x, state._replace(conv=state.conv[..., :2])),
        "state cannot be read": (x, freed),
    }
    for message, arguments in faults.items():
        with pytest.raises((ValueError, TypeError), match=message):
            layer.step(*arguments)
    with pytest.raises(RuntimeError, match="dtype"):
        layer.step(x.double(), state)
    assert not any(taken)
