"""The numbers of the gated delta rule, on every backend."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.backends import backends_of, variants_of
from tests.checks import (
    assert_all_near,
    assert_delta_parity,
    assert_near,
    results_and_gradients,
    scatter,
)
from vortex_rs.testing import check_parity
from vortex_rs.torch import delta_rule
from vortex_rs.torch._ops import DELTA, DELTA_STEP, DeltaStepInputs
from vortex_rs.torch._ops.delta.cases import by_head, draw
from vortex_rs.torch._ops.framework.cases import with_padding

each_variant, each_backend = variants_of(DELTA), backends_of(DELTA)
each_fast = pytest.mark.parametrize("backend", ["rust", "chunked"], indirect=True)
each_decay = pytest.mark.parametrize("decay", [by_head, dict], ids=["by head", "by channel"])
SERIES = ("q", "k", "v", "g", "beta")


def ones(length, **changes):
    return {name: torch.ones(1, length, 1, 1) for name in ("q", "k", "v")} | changes


def each_step(length, value):
    return torch.full((1, length, 1), float(value))


def steps_of(arguments, steps):
    return arguments | {name: arguments[name][:, steps] for name in SERIES}


@pytest.mark.parametrize(
    ("theirs", "decay", "key_heads"),
    [
        (modeling_qwen3_5.torch_recurrent_gated_delta_rule, by_head, 2),
        (modeling_kimi_linear.recurrent_kimi_delta_attention, dict, 4),
    ],
)
def test_the_reference_is_the_recurrence_of_transformers(theirs, decay, key_heads):
    a = decay(draw((2, 9, 4, 3), 5, key_heads))
    want = theirs(*(a[name] for name in SERIES), a["initial_state"], True, True)
    assert_all_near(delta_rule(**a, backend="reference"), want)


@each_variant
def test_known_answers(variant):
    def y(length, **changes):
        return variant.delta(**ones(length, **changes))[0].flatten().tolist()

    # A key of length 1 with a beta of 1 overwrites what was stored under it.
    assert y(3, v=torch.tensor([5.0, -2, 7]).view(1, 3, 1, 1)) == [5, -2, 7]
    assert y(3, beta=each_step(3, 0.5), scale=8) == [4, 6, 7]
    assert y(40, beta=each_step(40, 2)) == [2, 0] * 20
    four, half = torch.full((1, 1, 1, 1), 4.0), each_step(3, -math.log(2))
    assert y(3, g=half, beta=each_step(3, 0), initial_state=four) == pytest.approx([2, 1, 0.5])
    reset = torch.tensor([[True, False, True]])
    assert y(3, beta=each_step(3, 0.5), initial_state=four, reset=reset) == [0.5, 0.75, 0.5]
    assert y(3, beta=each_step(3, 0.5), mask=reset) == [0.5, 0, 0.75]
    tiny = torch.full((1, 1, 1, 1), 1e-3)
    assert y(1, q=tiny, k=tiny, normalize_qk=True) == pytest.approx([0.5])
    assert y(1, q=0 * tiny, k=0 * tiny, normalize_qk=True) == [0]


@each_variant
@given(data=st.data())
def test_any_shape_options_and_strides(variant, data):
    sizes = [data.draw(st.integers(1, most)) for most in (2, 70, 2, 3, 37, 37)]
    batch, length, key_heads, group, key_dim, value_dim = sizes
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    variant.need(dtype)
    # With one channel, a normalised key's gradient is nothing but rounding error.
    arguments = draw((batch, length, key_heads * group, value_dim), key_dim + 2, key_heads, dtype)
    random = data.draw(st.randoms(use_true_random=True))
    reset, mask = (
        torch.tensor([[random.random() < share for _ in range(length)] for _ in range(batch)])
        for share in (0.1, 0.8)
    )
    if data.draw(st.booleans()):
        arguments = with_padding(DELTA, arguments, mask=mask)
    arguments = data.draw(st.sampled_from([by_head, dict]))(arguments | {"reset": reset})
    for name in data.draw(st.sets(st.sampled_from(["g", "beta", "initial_state", "reset"]))):
        del arguments[name]
    strided = {k: scatter(x, random) if torch.is_tensor(x) else x for k, x in arguments.items()}
    assert_delta_parity(variant, strided, by_channel=False)


@each_fast
@each_decay
@pytest.mark.slow
def test_the_largest_dims_past_a_checkpoint(backend, decay):
    assert_delta_parity(backend, decay(draw((1, 530, 1, 35), 512, 1)))
    assert_delta_parity(backend, decay(draw((1, 70, 1, 512), 35, 1)))


@each_fast
@each_decay
def test_a_slow_decay_does_not_drift(backend, decay):
    length = 1 << 18
    arguments = ones(length, beta=each_step(length, 0), initial_state=torch.ones(1, 1, 2, 1))
    arguments |= {name: torch.ones(1, length, 1, 2) for name in ("q", "k")}
    arguments = decay(arguments | {"g": torch.full((1, length, 1, 2), -3e-6)})
    assert_near(backend.delta(**arguments)[1], torch.full((1, 1, 2, 1), math.exp(-3e-6 * length)))


@each_variant
@each_decay
@pytest.mark.parametrize("g", [-200, -math.inf])
def test_a_huge_decay_forgets_everything(variant, decay, g):
    arguments = draw((1, 70, 2, 3), 5)
    arguments = decay(arguments | {"g": torch.full_like(arguments["g"], g)})
    want, _ = variant.delta(**arguments | {"g": None}, reset=torch.ones(1, 70, dtype=torch.bool))
    y, *rest = results_and_gradients(variant.delta, arguments)
    assert_near(y, want)
    assert all(tensor.isfinite().all() for tensor in rest)


@each_fast
@each_decay
def test_the_gradient_of_a_strong_decay_keeps_its_digits(backend, decay):
    """A model multiplies it by g, to find the gradient of the decay's rate."""
    arguments = draw((1, 70, 2, 19))
    arguments["g"][:, 21::9] = -40
    got, want = (
        results_and_gradients(function, decay(arguments))[6][:, 21::9]
        for function in (backend.delta, lambda **x: delta_rule(**x, backend="reference"))
    )
    assert want.abs().max() < 1e-15
    assert_near(got, want)


@each_fast
@each_decay
def test_growth_is_right_or_refused(backend, decay):
    arguments = draw((1, 131, 2, 19))

    def growing(*pairs):
        g = torch.zeros_like(arguments["g"])
        for steps, value in pairs:
            g[:, steps, :, 0] = value
        return decay(arguments | {"g": g})

    assert_delta_parity(backend, growing((slice(60, 70), 4.9), (80, -80)), gradients=False)
    for pairs in ([(slice(None), 0.4)], [(17, -1e9), (18, 90)], [(130, math.inf)]):
        with pytest.raises(ValueError, match=r"^g adds up to more than 50"):
            backend.delta(**growing(*pairs))
    # A reset ends the growth, and padding has none.
    steps = torch.arange(131)[None]
    for masks in ({"reset": steps == 70}, {"mask": steps < 70}):
        assert_delta_parity(backend, growing((slice(None), 0.4)) | masks, gradients=False)


@each_variant
@pytest.mark.parametrize("g", [0.045, 0.12, 1.0])
def test_growth_that_each_update_cancels_costs_no_digits(variant, g):
    v = torch.randn(1, 44, 1, 1, generator=torch.Generator().manual_seed(0))
    steps = torch.arange(44)[None, :, None]
    arguments = ones(44, v=v, g=each_step(44, g) * (steps < 16 if g == 0.12 else 1))
    y, _, _, _, grad_v, _ = results_and_gradients(variant.delta, arguments)
    assert_near(y, v)
    assert_near(grad_v[:, :-1], v.cos()[:, :-1])


def test_the_reference_and_the_step_overflow():
    arguments = ones(3, g=each_step(3, 50), beta=each_step(3, 0.5))
    assert not delta_rule(**arguments, backend="reference")[0][0, 2].isfinite()
    one = torch.ones(1, 1, 1)
    assert not DELTA_STEP(
        DeltaStepInputs(one, one, one, torch.ones(1, 1, 1, 1), 90 * one)
    ).isfinite()


@each_variant
@pytest.mark.parametrize("name", [*SERIES, "initial_state"])
def test_a_nan_reaches_only_the_later_steps_of_its_document(variant, name):
    arguments = draw((1, 90, 4, 19)) | {"reset": torch.arange(90)[None] == 41}
    clean, state = variant.delta(**arguments)
    arguments[name][0, 2 if name == "initial_state" else 35].view(-1)[0] = math.nan
    y, after = variant.delta(**arguments)
    is_nan = y.isnan()
    assert is_nan.any() and torch.equal(
        is_nan.cpu(), delta_rule(**arguments, backend="reference")[0].isnan()
    )
    assert_all_near([y[~is_nan], after], [clean[~is_nan], state])


@each_backend
@each_decay
def test_a_sequence_in_pieces_and_steps_is_the_whole(backend, decay):
    arguments = backend.put(decay(draw((2, 75, 4, 19))) | {"scale": 0.3})
    ys, state = [], arguments["initial_state"]
    for steps in (slice(0, 0), slice(0, 37), slice(37, 72)):
        y, state = backend.delta(**steps_of(arguments, steps) | {"initial_state": state})
        ys.append(y)
    for step in range(72, 75):
        q, k, v, g, beta = (arguments[name][:, step] for name in SERIES)
        inputs = DeltaStepInputs(q, k, v, state, g.reshape(2, 4, -1), beta, 0.3, True)
        ys.append(DELTA_STEP(inputs)[:, None])
    assert_all_near([torch.cat(ys, 1), state], backend.delta(**arguments))


@each_fast
def test_autocast_changes_nothing(backend):
    arguments = draw((1, 70, 2, 5))
    with torch.autocast(backend.device, torch.bfloat16):
        got = backend.delta(**arguments)
    assert all(map(torch.equal, got, backend.delta(**arguments)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": (2, 3, 5)}, ValueError, r"q has shape \(2, 3, 5\); expected \(batch, length, key_h"),
        ({"k": (2, 3, 4, 5)}, ValueError, r"k has shape .*key_heads=2"),
        ({"v": (2, 4, 3, 7)}, ValueError, r"v has shape .*length=3"),
        ({"v": (2, 3, 3, 7)}, ValueError, "v has 3 heads; expected a multiple of q's key_heads=2"),
        ({"v": (2, 3, 0, 7)}, ValueError, "v has 0 heads"),
        ({"v": (2, 3, 4, 513)}, ValueError, "v has value_dim=513; expected 1 to 512"),
        ({"q": (2, 3, 2, 513), "k": (2, 3, 2, 513)}, ValueError, "q has key_dim=513"),
        ({"q": (2, 3, 2, 0), "k": (2, 3, 2, 0)}, ValueError, "q has key_dim=0"),
        ({"g": (2, 3, 2)}, ValueError, r"g has shape .*heads=4\)"),
        ({"g": (2, 3, 4, 7)}, ValueError, "g has shape .*key_dim=5.*leave out the last axis"),
        ({"beta": (2, 3, 4, 1)}, ValueError, "beta has shape"),
        ({"initial_state": (2, 4, 7, 5)}, ValueError, "initial_state has .*key_dim=5, value_dim=7"),
        ({"mask": (2, 3)}, TypeError, "mask has dtype"),
        ({"reset": torch.ones(2, 4, dtype=torch.bool)}, ValueError, "reset has shape"),
        ({"beta": 1.0}, TypeError, "beta is a float"),
        ({"scale": torch.ones(())}, TypeError, "scale is a Tensor"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
    ],
)
def test_bad_input(changes, error, message):
    changes = {k: torch.ones(x) if isinstance(x, tuple) else x for k, x in changes.items()}
    with pytest.raises(error, match=f"^{message}"):
        delta_rule(**draw((2, 3, 4, 7), 5) | changes)


def with_changed(name, change):
    def rule(q, k, v, **options):
        arguments = {"q": q, "k": k, "v": v} | options
        return delta_rule(**{k: change(x) if k == name else x for k, x in arguments.items()})

    return rule


@pytest.mark.parametrize(
    ("name", "change", "case"),
    [
        ("g", lambda g: g * 1.001, "decay by head"),
        ("g", lambda g: g.clamp(min=-20), "short memory"),
        ("g", lambda g: g.cumsum(1).diff(dim=1, prepend=0 * g[:, :1]), "sudden decays"),
        ("g", lambda g: g.clamp(max=0), "growth"),
        ("beta", lambda beta: beta.clamp(max=1.99), "beta of 2"),
        ("k", lambda k: k.flip(2), "decay by channel"),
    ],
)
@pytest.mark.slow
def test_the_parity_cases_catch_a_wrong_rule(name, change, case):
    report = check_parity(with_changed(name, change), operator="delta_rule")
    assert not report.exceptions
    assert any(error > report.limits[case][each] for each, error in report.errors[case].items())
