"""Our matrix products, and the linear layers and embeddings that use them, against torch's."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vortex_rs as vx
from tests.checks import assert_near
from vortex_rs import _native
from vortex_rs._core.threads import Threads
from vortex_rs.torch import _linear, use_backend
from vortex_rs.torch._embedding import embed
from vortex_rs.torch._linear import linear, project


@pytest.fixture
def calls(monkeypatch):
    """The shape of each left operand that the kernel gets."""
    found, multiply = [], _native.multiply
    monkeypatch.setattr(_native, "multiply", lambda x, *a: (found.append(x.shape), multiply(x, *a)))
    return found


def draw(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(function, *tensors):
    y = function(*tensors)
    grad_y = torch.arange(y.numel()).view(y.shape).remainder(7).sub(3).to(y.dtype)
    return y, *torch.autograd.grad(y, tensors, grad_y)


def exact(*tensors):
    return with_gradients(
        nn.functional.linear, *(x.detach().double().requires_grad_() for x in tensors)
    )


# Rows, inputs and outputs, on both sides of each size at which the kernel's loops change.
SIZES = [(1, 1, 1), (3, 131, 19), (16, 40, 33), (17, 257, 31), (61, 515, 771), (2051, 7, 5)]


@pytest.mark.parametrize("sizes", SIZES)
def test_results_and_gradients(isa, calls, sizes):
    rows, inputs, outputs = sizes
    tensors = draw((rows, inputs), (outputs, inputs), (outputs,))
    for got, want in zip(with_gradients(linear, *tensors), exact(*tensors), strict=True):
        assert_near(got, want, 2e-6)
    assert calls == [(rows, inputs), (rows, outputs), (outputs, rows)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 50])
def test_half_precision_is_rounded_once(isa, dtype, rows):
    tensors = draw((rows, 600), (37, 600), (37,), dtype=dtype)
    for got, want in zip(with_gradients(linear, *tensors), exact(*tensors), strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("rows", [(), (3,), (2, 1, 25)])
def test_any_axes_and_strides(isa, rows):
    x, weight, bias = draw((*rows, 90), (45, 35), (70,))
    for tensors in ((x[..., ::2], weight.T, bias[::2]), (x[..., 3:38], weight[:1].expand(9, -1))):
        for got, want in zip(with_gradients(linear, *tensors), exact(*tensors), strict=True):
            assert_near(got, want, 2e-6)


def test_the_bits_are_the_same_on_any_number_of_threads():
    tensors, found = draw((131, 700), (290, 700), (290,)), []
    for count in (1, 2, 7):
        vx.set_num_threads(count)
        found.append(with_gradients(linear, *tensors))
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*found, strict=True))


@pytest.mark.parametrize("rows", [5, 53])
@torch.no_grad()
def test_a_nan_or_an_infinity_reaches_only_its_own_row_and_column(isa, rows):
    x, weight = draw((rows, 300), (21, 300))
    x[1, 255], weight[20, 3] = torch.nan, torch.inf
    assert torch.equal(linear(x, weight).isfinite(), (x @ weight.T).isfinite())


def test_the_result_may_be_changed_in_place():
    x, weight = draw((2, 3, 4), (5, 4))
    want = torch.autograd.grad((x @ weight.T).relu().sum(), x)[0]
    assert_near(torch.autograd.grad(linear(x, weight).relu_().sum(), x)[0], want)


def test_a_frozen_layer_keeps_no_input(calls):
    x, weight = draw((3, 4), (5, 4))
    given = x * 2
    y = linear(given, weight.detach())
    given.zero_()
    y.sum().backward()
    assert len(calls) == 2
    assert_near(x.grad, 2 * weight.sum(0).expand(3, 4))


def test_second_and_batched_derivatives():
    def derivatives(function):
        x, weight = draw((3, 4), (5, 4))
        y = function(x, weight).square()
        batched = torch.autograd.grad(
            y, weight, torch.eye(15).view(15, 3, 5), retain_graph=True, is_grads_batched=True
        )
        first = torch.autograd.grad(y.sum(), x, create_graph=True)[0]
        return *batched, *torch.autograd.grad(first.square().sum(), (x, weight))

    for pair in zip(derivatives(linear), derivatives(nn.functional.linear), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    "context",
    [
        lambda layer: layer.register_forward_hook(lambda *_: None),
        lambda layer: layer.register_full_backward_hook(lambda *_: None),
        lambda _: torch.autocast("cpu"),
        lambda _: FlopCounterMode(display=False),
        lambda _: use_backend("reference"),
    ],
)
def test_whatever_watches_a_layer_gets_the_module_call(calls, context):
    layer, (x,) = nn.Linear(4, 5), draw((3, 4))
    with context(layer):
        assert torch.equal(project(layer, x), layer(x))
    assert calls == []
    project(layer, x)
    assert calls == [(3, 4)]


@torch.no_grad()
def test_a_processor_or_a_layer_that_would_not_gain_keeps_torchs_products(monkeypatch, calls):
    x, weight = draw((3, 4), (5, 4))
    for name, value in (("DTYPES", {}), ("FEWEST_WEIGHTS", 21), ("MOST_ROWS", 2)):
        with monkeypatch.context() as patch:
            patch.setattr(_linear, name, value)
            linear(x, weight)
    assert calls == []


def test_checkpointing_survives_a_hook_that_is_gone_by_the_backward_pass():
    layer, (x,) = nn.Linear(4, 4, bias=False), draw((4, 4))
    with layer.register_forward_hook(lambda *_: None):
        y = checkpoint(project, layer, x, use_reentrant=False)
    for pair in zip(
        *(torch.autograd.grad(z.sum(), (x, layer.weight)) for z in (y, layer(x))), strict=True
    ):
        assert_near(*pair)


@pytest.mark.parametrize(
    "x", [torch.ones(3, 5), torch.ones(3, 4).double(), torch.ones(()), torch.ones(3, 4).bfloat16()]
)
def test_a_bad_input_gets_torchs_error(x):
    with pytest.raises(RuntimeError):
        project(nn.Linear(4, 5), x)


def test_an_empty_input():
    assert project(nn.Linear(4, 5), torch.ones(2, 0, 4)).shape == (2, 0, 5)


def test_the_kernel_refuses_matrices_that_disagree():
    with pytest.raises(ValueError, match="do not make a product"):
        _native.multiply(torch.ones(3, 4), torch.ones(5, 2), None, torch.ones(3, 2), Threads(1))


IDS = torch.tensor([[3, 0, 3], [6, 2, 3]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": 0},
        {"padding_idx": -1},
        {"dtype": torch.bfloat16},
        {"scale_grad_by_freq": True},
        {"max_norm": 1.0},
    ],
)
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
)
def test_an_embedding_has_torchs_gradient(options, context):
    ours = nn.Embedding(7, 5, **options)
    theirs = copy.deepcopy(ours)
    ys = embed(ours, IDS).mul_(2), theirs(IDS).mul_(2)
    with context():
        for y in ys:
            y.backward(torch.arange(30).view(2, 3, 5).to(y.dtype))
    assert torch.equal(*ys)
    assert torch.equal(ours.weight.grad, theirs.weight.grad)


def test_a_tied_embeddings_gradient_is_added_in_place():
    table = nn.Embedding(7, 5)
    loss = linear(embed(table, IDS), table.weight).square().sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    names = {event.name for event in profile.events()}
    assert "aten::add_" in names
    assert not names & {"aten::add", "aten::embedding_dense_backward"}
    want = torch.autograd.grad((table(IDS) @ table.weight.T).square().sum(), table.weight)[0]
    assert_near(table.weight.grad, want)
