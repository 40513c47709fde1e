"""The scan's numbers, on every backend."""

import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vortex_rs as vx
from tests.backends import RUST_VARIANTS, slow_unless_default
from tests.checks import (
    assert_all_near,
    assert_near,
    assert_parity,
    leaves,
    results_and_gradients,
    scatter,
)
from vortex_rs import mamba
from vortex_rs.torch import selective_scan, use_backend
from vortex_rs.torch._ops import CONV, SCAN, SCAN_AS_MAMBA
from vortex_rs.torch._ops.framework.cases import with_padding
from vortex_rs.torch._ops.scan.cases import draw


def ones(length, **changes):
    series = {name: torch.ones(1, length, 1) for name in ("u", "delta", "B", "C")}
    return series | {"A": -torch.ones(1, 1)} | changes


def test_halving(variant):
    state = torch.full((1, 1, 1), 4.0, requires_grad=True)
    y, _ = variant.scan(**ones(3, A=torch.tensor([[-math.log(2)]])), initial_state=state)
    assert y.flatten().tolist() == pytest.approx([3, 2.5, 2.25])
    assert torch.autograd.grad(y[0, 2, 0], state)[0].item() == pytest.approx(0.125)


def test_resets_restart_a_count(variant):
    reset = torch.tensor([[t in (0, 3) for t in range(8)]])
    arguments = ones(8, A=torch.zeros(1, 1), initial_state=torch.full((1, 1, 1), 9.0))
    assert variant.scan(**arguments, reset=reset)[0].flatten().tolist() == [1, 2, 3, 1, 2, 3, 4, 5]


def test_the_state_is_wider_than_bfloat16(backend):
    narrow = dict.fromkeys(["u", "B", "C"], torch.ones(1, 4096, 1, dtype=torch.bfloat16))
    y, state = backend.scan(**ones(4096, A=torch.zeros(1, 1), **narrow))
    assert (y.dtype, state.dtype, state.item()) == (torch.bfloat16, torch.float32, 4096)


def test_float16_does_not_overflow_inside(variant):
    arguments = ones(1)
    for name, value in {"u": 512, "B": 512, "C": 2**-10, "delta": 1}.items():
        arguments[name] = (arguments[name] * value).half()
    assert variant.scan(**arguments)[0].item() == 256


@pytest.mark.parametrize("softplus", [False, True])
def test_a_huge_step_forgets_everything(variant, softplus):
    arguments = ones(5, delta=torch.full((1, 5, 1), 100.0), A=torch.tensor([[-16.0]]))
    y, *rest = results_and_gradients(variant.scan, arguments | {"delta_softplus": softplus})
    assert y.flatten().tolist() == [100] * 5
    assert all(tensor.isfinite().all() for tensor in rest)


def test_a_tiny_step_keeps_its_digits(variant):
    y, _ = variant.scan(**ones(1, delta=torch.full((1, 1, 1), -30.0)), delta_softplus=True)
    assert y.item() == pytest.approx(math.exp(-30), rel=1e-5, abs=0)


def test_growth_overflows_and_nan_spreads_only_forward(variant):
    y, _ = variant.scan(**ones(4, A=torch.tensor([[40.0]])))
    assert y.flatten().tolist() == pytest.approx([1, math.exp(40), math.exp(80), math.inf], 1e-5)
    arguments = draw((1, 70, 3), 2)
    arguments["u"][0, 66, 1] = math.nan
    spoilt = variant.scan(**arguments)[0].isnan()[0].nonzero().tolist()
    assert spoilt == [[t, 1] for t in range(66, 70)]


@pytest.mark.parametrize("n", [1, 21, 32, 257, 512, 1024])
def test_many_states(backend, n):
    assert_parity(backend, draw((1, 3, 3), n), by_channel=False)


@pytest.mark.slow
def test_any_shape_stride_and_mix_of_dtypes(variant):
    @variant.examples(20)
    @given(
        shape=st.tuples(st.integers(1, 2), st.integers(1, 140), st.integers(2, 20)),
        n=st.integers(1, 20),
        groups=st.sampled_from([(1, 1), (1, 1), (2, 2), (3, 1), (2, 3)]),
        absent=st.sets(st.sampled_from(["D", "z", "delta_bias", "initial_state", "reset", "mask"])),
        dtypes=st.lists(
            st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), min_size=9
        ),
        random=st.randoms(use_true_random=True),
    )
    def check(shape, n, groups, absent, dtypes, random):
        shape = (*shape[:2], shape[2] * math.lcm(*groups))
        arguments = draw(shape, n, groups[0]) | {"C": draw(shape, n, groups[1], seed=1)["C"]}
        chance = torch.rand(2, *shape[:2], generator=torch.Generator().manual_seed(n))
        for name, dtype in zip(list(arguments)[:9], dtypes, strict=False):
            arguments[name] = arguments[name].to(dtype)
        if "mask" not in absent:
            arguments = with_padding(SCAN, arguments, mask=chance[0] < 0.8)
        arguments["reset"] = chance[1] < 0.05
        arguments = {name: value for name, value in arguments.items() if name not in absent}

        def strided(*args, **kwargs):
            kwargs = {k: scatter(x, random) if torch.is_tensor(x) else x for k, x in kwargs.items()}
            return variant.scan(*(scatter(x, random) for x in args), **kwargs)

        scattering = type(variant)(variant.name, variant.device)
        scattering.scan = strided
        assert_parity(scattering, arguments | {"scale_input": n % 2 == 0}, by_channel=False)

    check()


def test_expanded_inputs_and_gradients(variant):
    arguments = draw((2, 20, 35), 3)
    arguments["delta"] = arguments["delta"][..., :1].clone()
    found = []
    for settle in (torch.Tensor.contiguous, lambda tensor: tensor):
        inputs = leaves(arguments)
        y, _ = variant.scan(**arguments | {"delta": settle(arguments["delta"].expand(2, 20, 35))})
        found.append([y, *torch.autograd.grad(y, inputs, settle(y.new_ones(()).expand_as(y)))])
    for got, want in zip(*found, strict=True):
        assert_near(got, want)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_axes(backend, shape):
    arguments = draw(shape, 2)
    inputs = leaves(arguments)
    y, state = backend.scan(**arguments)
    assert y.shape == shape
    assert torch.equal(state.cpu(), arguments["initial_state"])
    grads = torch.autograd.grad(y.sum() + state.sum(), inputs, materialize_grads=True)
    for tensor, grad in zip(inputs, grads, strict=True):
        assert (grad == (tensor is arguments["initial_state"])).all()


def test_float64_is_exact_and_passes_gradcheck(variant):
    variant.need(torch.float64)
    assert_parity(variant, draw(dtype=torch.float64))
    arguments = draw((1, 67, 2), 3, dtype=torch.float64)
    names = list(arguments)[:9]
    flags = {"mask": torch.arange(67)[None] % 7 != 3, "reset": torch.arange(67)[None] == 30}

    def scan(*tensors):
        return variant.scan(**dict(zip(names, tensors, strict=True)), **flags, delta_softplus=True)

    assert torch.autograd.gradcheck(scan, leaves(arguments), fast_mode=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"B": torch.ones(2, 4, 5)}, ValueError, r"B has shape \(2, 4, 5\).*vortex_rs.mamba"),
        ({"C": torch.ones(2, 5, 2, 4)}, ValueError, "C has 2 groups"),
        ({"D": torch.ones(1)}, ValueError, r"D has shape \(1,\); expected \(dim=3\)"),
        ({"initial_state": torch.ones(1, 3, 4)}, ValueError, "initial_state has shape"),
        ({"A": torch.ones(3, 1025)}, ValueError, "A has n=1025"),
        ({"u": torch.ones(5, 3)}, ValueError, "u has shape"),
        ({"delta": torch.ones(2, 5, 3).long()}, TypeError, "delta has dtype torch.int64"),
        ({"mask": torch.ones(2, 5)}, TypeError, "mask has dtype"),
        ({"A": None}, TypeError, "A is a NoneType"),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    with pytest.raises(error, match=message):
        backend.scan(**draw((2, 5, 3), 4) | changes)


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_two_to_the_31(kernel, axis):
    arguments, strides = kernel.put(draw((3, 3, 3), 2, dtype=torch.float16)), [9, 3, 1]
    strides[axis] = 2**30 + 32
    # On the CPU, only the pages that are touched take memory.
    far = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=kernel.device)
    got = results_and_gradients(kernel.scan, arguments | {"u": far.copy_(arguments["u"])})
    for pair in zip(got, results_and_gradients(kernel.scan, arguments), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=slow_unless_default(name)) for name in RUST_VARIANTS],
    indirect=True,
)
@pytest.mark.parametrize(
    ("shape", "n", "groups", "by_time"),
    [
        ((50, 12, 64), 16, None, False),  # Sequences share a task.
        ((40, 9, 300), 6, None, False),  # And its sums of B and C are partial.
        ((1, 4200, 48), 16, None, False),  # Those sums are written in pieces.
        ((3, 200, 192), 1, 2, True),
        ((2, 132, 400), 5, None, False),  # Bands of every width.
    ],
)
def test_shapes_that_are_cut_differently(variant, shape, n, groups, by_time):
    arguments = draw(shape, n, groups)
    if by_time:
        series = ("u", "delta", "z", "B", "C")
        arguments |= {k: arguments[k].movedim(1, -1).contiguous().movedim(-1, 1) for k in series}
    assert_parity(variant, arguments)
    found = []
    for threads in (1, 2, 7):
        with mock.patch("vortex_rs._core.threads._chosen", threads):
            found.append(results_and_gradients(variant.scan, arguments))
    assert all(all(map(torch.equal, found[0], each)) for each in found[1:])


def test_a_rate_of_minus_infinity_forgets_at_once(kernel):
    """Also beside masked steps, whose dt of 0 must not meet it."""
    arguments = draw((1, 11, 3), 2) | {"mask": (torch.arange(11) % 3 > 0)[None]}
    found = []
    for rate in (-torch.inf, -1e30):
        u = arguments["u"].clone().requires_grad_()
        y, _ = kernel.scan(**arguments | {"A": torch.full((3, 2), rate), "u": u})
        found.append((y, *torch.autograd.grad(y.sum(), u)))
    torch.testing.assert_close(*found)


def test_devices_must_agree():
    arguments = draw((1, 4, 2), 2)
    with pytest.raises(ValueError, match="D is on device meta, but u is on cpu"):
        selective_scan(**arguments | {"D": arguments["D"].to("meta")})


def scan_in_worker(batch):
    vx.set_num_threads(2)
    return selective_scan(**batch[0])[1]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_forked_loader_workers():
    arguments = draw((1, 200, 512))
    want = scan_in_worker([arguments])
    loader = torch.utils.data.DataLoader(
        [arguments] * 2,
        num_workers=2,
        collate_fn=scan_in_worker,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert [torch.equal(state, want) for state in loader] == [True, True]


def test_per_sample_gradients_in_mambas_layouts(auto, monkeypatch):
    torch.manual_seed(0)
    shapes = [(4, 3), (4, 2), (3, 1, 4, 5)]
    weight, A, x = (auto.put(-torch.rand(shape)) for shape in shapes)

    def one(weight, A, x):
        u = mamba.causal_conv1d_fn(x, weight, activation="silu")
        return mamba.selective_scan_fn(u, -x, A, u[:, :2], x[:, 2:], z=x).sin().sum()

    per_sample = torch.vmap(torch.func.grad(one, (0, 1)), (None, None, 0))
    with use_backend("reference"):
        want = per_sample(weight, A, x)
    for operator in (SCAN, SCAN_AS_MAMBA, CONV):
        monkeypatch.setitem(operator.plain, "reference", None)
    assert_all_near(per_sample(weight, A, x), want)
