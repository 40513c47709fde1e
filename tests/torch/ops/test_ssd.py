"""The numbers of Mamba-2's scan, on every backend."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.backends import backends_of, variants_of
from tests.checks import (
    assert_all_near,
    assert_near,
    assert_ssd_parity,
    leaves,
    results_and_gradients,
    scatter,
)
from vortex_rs.testing import check_parity
from vortex_rs.torch import selective_scan, ssd_scan, use_backend
from vortex_rs.torch._ops import SSD
from vortex_rs.torch._ops.framework.cases import with_padding
from vortex_rs.torch._ops.framework.parity import LIMITS, relative_error
from vortex_rs.torch._ops.ssd.cases import draw

each_variant, each_backend = variants_of(SSD), backends_of(SSD)


def ones(length, **changes):
    series = {name: torch.ones(1, length, 1, 1) for name in ("x", "B", "C")}
    return series | {"dt": torch.ones(1, length, 1), "A": -torch.ones(1)} | changes


def test_the_reference_is_the_selective_scan_with_shared_rates():
    a = draw((2, 9, 4, 3), 5, groups=2, dtype=torch.float64)
    dt, bias, D = (a[name].repeat_interleave(3, -1) for name in ("dt", "dt_bias", "D"))
    A = a["A"].repeat_interleave(3)[:, None].expand(12, 5)
    options = {"z": a["z"].flatten(2), "initial_state": a["initial_state"].flatten(1, 2)}
    y, state = selective_scan(
        a["x"].flatten(2), dt, A, a["B"], a["C"], D, delta_bias=bias, delta_softplus=True, **options
    )
    got = ssd_scan(**a, backend="reference")
    assert_near(got[0].flatten(2), y)
    assert_near(got[1].flatten(1, 2), state)


@each_variant
def test_known_answers(variant):
    def y(length, **changes):
        return variant.ssd(**ones(length, **changes))[0].flatten().tolist()

    halving = {"A": torch.tensor([-math.log(2)]), "initial_state": torch.full((1, 1, 1, 1), 4.0)}
    assert y(3, **halving) == pytest.approx([3, 2.5, 2.25])
    reset, still = torch.tensor([[t in (0, 3) for t in range(6)]]), torch.zeros(1)
    assert y(6, **halving | {"A": still}, reset=reset) == [1, 2, 3, 1, 2, 3]
    dt = torch.tensor([[[-1.0], [1], [5]]])
    assert y(3, A=still, dt=dt) == [0, 1, 6]
    assert y(3, A=still, dt=dt, dt_limit=(0.5, 2)) == [0.5, 1.5, 3.5]
    assert y(3, A=still, dt=dt, dt_limit=(-math.inf, math.inf)) == [-1, 0, 5]
    tiny = y(1, dt=torch.full((1, 1, 1), -30.0), dt_softplus=True)
    assert tiny == pytest.approx([math.exp(-30)], rel=1e-5, abs=0)


@each_variant
def test_a_huge_step_forgets_everything(variant):
    arguments = ones(70, dt=torch.full((1, 70, 1), 100.0), A=torch.tensor([-16.0]))
    y, *rest = results_and_gradients(variant.ssd, arguments)
    assert y.flatten().tolist() == [100] * 70
    assert all(tensor.isfinite().all() for tensor in rest)


@each_variant
def test_sixteen_bits_are_widened_inside(variant):
    values = {"x": 512, "B": 512, "C": 2**-10}
    arguments = ones(1, **{k: torch.full((1, 1, 1, 1), x).half() for k, x in values.items()})
    assert variant.ssd(**arguments)[0].item() == 256
    narrow = dict.fromkeys(["x", "B", "C"], torch.ones(1, 600, 1, 1, dtype=torch.bfloat16))
    with torch.autocast(variant.device, torch.bfloat16):
        y, state = variant.ssd(**ones(600, A=torch.zeros(1), **narrow), dt_bias=torch.ones(1) / 512)
    assert (y.dtype, state.dtype, state.item()) == (torch.bfloat16, torch.float32, 600 * 513 / 512)


@each_variant
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["x", "dt", "B", "C"])
def test_a_bad_value_spoils_no_earlier_step_and_no_other_document(variant, name, bad):
    arguments = draw((1, 140, 2, 3), 4) | {"reset": torch.arange(140)[None] == 78}
    clean = variant.ssd(**arguments)
    arguments[name][0, 70].view(-1)[0] = bad
    y, state = variant.ssd(**arguments)
    want = ssd_scan(**arguments, backend="reference")[0].isfinite()
    assert not want.all()
    assert torch.equal(y.isfinite().cpu(), want)
    assert torch.equal(y[:, 78:], clean[0][:, 78:]) and torch.equal(state, clean[1])


@each_variant
@pytest.mark.slow
def test_any_shape_stride_and_mix_of_dtypes(variant):
    @variant.examples(30)
    @given(
        length=st.integers(1, 200),
        heads=st.integers(3, 5),
        head_dim=st.sampled_from([1, 7, 16, 24, 45, 64, 113]),
        n=st.sampled_from([1, 5, 16, 30, 67]),
        groups=st.integers(1, 3),
        absent=st.sets(st.sampled_from(["D", "z", "dt_bias", "initial_state", "reset", "mask"])),
        dtypes=st.lists(
            st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), min_size=9
        ),
        random=st.randoms(use_true_random=True),
    )
    def check(length, heads, head_dim, n, groups, absent, dtypes, random):
        arguments = draw((2, length, heads * groups, head_dim), n, groups)
        chance = torch.rand(2, 2, length, generator=torch.Generator().manual_seed(n))
        for name, dtype in zip(list(arguments)[:9], dtypes, strict=False):
            # The gradient of A can be too large for float16.
            is_too_narrow = (name, dtype) == ("A", torch.float16)
            arguments[name] = arguments[name].to(torch.bfloat16 if is_too_narrow else dtype)
        if "mask" not in absent:
            arguments = with_padding(SSD, arguments, mask=chance[0] < 0.8)
        arguments["reset"] = chance[1] < 0.05
        arguments = {name: value for name, value in arguments.items() if name not in absent}

        def strided(*args, **kwargs):
            kwargs = {k: scatter(x, random) if torch.is_tensor(x) else x for k, x in kwargs.items()}
            return variant.ssd(*(scatter(x, random) for x in args), **kwargs)

        assert_ssd_parity(variant, arguments, strided, by_channel=False)

    check()


@each_variant
@pytest.mark.parametrize(("n", "length"), [(64, 128), (130, 385), (1024, 70)])
@pytest.mark.slow
def test_many_states_and_long_gaps(variant, n, length):
    steps = torch.arange(length).expand(2, -1)
    mask = (steps < torch.tensor([[30], [0]])) | (steps >= torch.tensor([[length - 9], [66]]))
    assert_ssd_parity(variant, with_padding(SSD, draw((2, length, 3, 9), n), mask=mask))


@pytest.mark.parametrize("backend", ["rust", "chunked"], indirect=True)
@pytest.mark.slow
def test_a_hundred_thousand_steps(backend):
    """Steps are all of one size, so that an error in a decay always has the same sign."""
    rates = torch.tensor([-1e-9, -3e-7, -1e-5, -1e-2, -30.0])
    arguments = draw((1, 100_000, 5, 3), 2) | {"A": rates, "dt_softplus": False, "dt_bias": None}
    arguments["dt"].fill_(1)
    arguments["initial_state"] *= 1000

    def in_float64(**x):
        wide = {k: x[k].double() if torch.is_tensor(x[k]) else x[k] for k in x}
        return ssd_scan(**wide, backend="rust" if backend.name == "chunked" else "chunked")

    def run(scan):
        inputs, (y, state) = leaves(arguments), scan(**arguments)
        return [y, state, *torch.autograd.grad((y * arguments["x"].detach().to(y)).sum(), inputs)]

    got, want = run(backend.ssd), run(in_float64)
    assert relative_error(got[0], want[0], channel_axis=2) <= LIMITS[torch.float32]
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


@each_backend
@pytest.mark.parametrize("shape", [(0, 5, 2, 3), (2, 0, 2, 3), (2, 5, 0, 3), (2, 70, 2, 0)])
def test_empty_axes(backend, shape):
    arguments = draw(shape, 2)
    inputs = leaves(arguments)
    y, state = backend.ssd(**arguments)
    assert y.shape == shape
    assert torch.equal(state.cpu(), arguments["initial_state"])
    grads = torch.autograd.grad(y.sum() + state.sum(), inputs, materialize_grads=True)
    for tensor, grad in zip(inputs, grads, strict=True):
        assert (grad == (tensor is arguments["initial_state"])).all()


@each_variant
def test_float64_is_exact_and_passes_gradcheck(variant):
    variant.need(torch.float64)
    assert_ssd_parity(variant, draw(dtype=torch.float64))
    arguments = draw((1, 67, 2, 2), 3, dtype=torch.float64)
    names = list(arguments)[:9]
    flags = {"mask": torch.arange(67)[None] % 7 != 3, "reset": torch.arange(67)[None] == 30}

    def scan(*tensors):
        return variant.ssd(**dict(zip(names, tensors, strict=True)), **flags, dt_softplus=True)

    assert torch.autograd.gradcheck(scan, leaves(arguments), fast_mode=True)


@each_backend
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(2, 5, 12)}, ValueError, r"x has shape \(2, 5, 12\)"),
        ({"dt": torch.ones(2, 4, 5)}, ValueError, r"dt has shape.*heads=4"),
        ({"A": torch.ones(4, 6)}, ValueError, r"A has shape \(4, 6\); expected \(heads=4\)"),
        ({"B": torch.ones(2, 5, 6)}, ValueError, r"B has shape.*groups"),
        ({"C": torch.ones(2, 5, 2, 6)}, ValueError, "C has shape"),
        (dict.fromkeys("BC", torch.ones(2, 5, 3, 6)), ValueError, "B has 3 groups.*heads=4"),
        (dict.fromkeys("BC", torch.ones(2, 5, 1, 1025)), ValueError, "B has n=1025"),
        ({"D": torch.ones(3)}, ValueError, r"D has shape \(3,\); expected \(heads=4\)"),
        ({"D": torch.ones(4, 1)}, ValueError, "D has shape.*head_dim=3"),
        ({"z": torch.ones(2, 5, 12)}, ValueError, "z has shape"),
        ({"initial_state": torch.ones(2, 4, 6, 3)}, ValueError, "initial_state has shape"),
        ({"reset": torch.ones(5, dtype=torch.bool)}, ValueError, "reset has shape"),
        ({"mask": torch.ones(2, 5)}, TypeError, "mask has dtype"),
        ({"dt_limit": (2, 1)}, ValueError, "dt_limit is"),
        ({"dt_limit": (0, math.nan)}, ValueError, "dt_limit is"),
        ({"dt_limit": 3}, TypeError, "dt_limit is 3"),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    with pytest.raises(error, match=message):
        backend.ssd(**draw((2, 5, 4, 3), 6) | changes)


def test_a_backend_of_another_operator_is_refused():
    with pytest.raises(ValueError, match=r"backend is 'triton'.*chunked"):
        ssd_scan(**ones(1), backend="triton")
    with pytest.raises(ValueError, match="backend is 'chunked'"):
        check_parity("chunked")
    with pytest.raises(ValueError, match="operator is 'ssd'"):
        check_parity("rust", operator="ssd")


class Limited(torch.nn.Module):
    def forward(self, tensors):
        return ssd_scan(**tensors, dt_softplus=True, dt_limit=(0.1, torch.inf))


@pytest.mark.parametrize("backend", ["rust", "chunked"], indirect=True)
@pytest.mark.parametrize(
    "how", ["vmap", *(pytest.param(how, marks=pytest.mark.slow) for how in ("compile", "export"))]
)
def test_dt_limit_and_a_D_for_each_head_can_be_traced(backend, how):
    """`ssd_scan` converts these two before it calls the operator."""
    tensors, eager = backend.put(draw((2, 9, 4, 3), 5, groups=2)), Limited()
    del tensors["dt_softplus"]

    def mapped(x):
        results = torch.vmap(lambda D: eager(x | {"D": D}))(torch.stack([-x["D"], x["D"]]))
        return [result[1] for result in results]

    with use_backend(backend.name):
        if how == "export":
            traced = torch.export.export(eager, (tensors,)).module()
        else:
            traced = (
                mapped
                if how == "vmap"
                else torch.compile(eager, fullgraph=True, backend="aot_eager")
            )
        got = results_and_gradients(lambda **x: traced(x), tensors)
    with use_backend("reference"):
        assert_all_near(got, results_and_gradients(lambda **x: eager(x), tensors))
