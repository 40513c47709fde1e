"""The in-place operators for decoding."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vortex_rs as vx
from tests.checks import assert_near
from vortex_rs import mamba, testing
from vortex_rs.torch import _parity
from vortex_rs.torch._ops import CONV, CONV_STEP, SCAN, SCAN_STEP, ConvStepInputs, ScanStepInputs
from vortex_rs.torch._ops.conv import cases as conv_cases
from vortex_rs.torch._ops.conv import reference as conv_reference
from vortex_rs.torch._ops.scan import cases as scan_cases
from vortex_rs.torch._ops.scan import reference as scan_reference

# The operator, a function that draws its arguments, and the name of its indices.
STEPS = {
    "scan": (SCAN_STEP, scan_cases.draw_step, "state_batch_indices"),
    "conv": (CONV_STEP, conv_cases.draw_step, "conv_state_indices"),
}
each_kernel = pytest.mark.parametrize(
    "variant",
    [*(f"rust-{isa}" for isa in vx._native.available_isas()), "triton-whole"],
    indirect=True,
)
each_step = pytest.mark.parametrize(("operator", "draw", "indices"), STEPS.values(), ids=STEPS)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def dtypes_of_x_and_state(backend):
    # Triton's interpreter truncates to bfloat16, where torch and a card round.
    narrow = [torch.float32, torch.float16] + [torch.bfloat16] * (not backend.interpreted)
    every = st.sampled_from([*narrow, torch.float64])
    return st.tuples(st.sampled_from(narrow) if backend.name == "triton" else every, every)


def assert_same_bits(operator, x, backend, through_sequences):
    """`through_sequences` is the definition of the step, run on the backend's sequence kernels."""
    want = through_sequences(
        x._replace(**{operator.states[0]: getattr(x, operator.states[0]).clone()})
    )
    y = operator(x, backend.name)
    for pair in zip((y, getattr(x, operator.states[0])), want, strict=True):
        if backend.device == "cuda":
            # A card adds up in an order that depends on the layout that its compiler chose.
            assert_near(*pair)
        else:
            assert torch.equal(*pair)


@pytest.mark.parametrize("name", ["scan_step", "ssd_step", "conv", "conv_step"])
def test_parity(kernel, name):
    assert testing.ParityReport(*_parity.measure(_parity.specs()[name], kernel.name)).failures == []


@each_kernel
def test_a_scan_step_has_the_bits_of_the_scan(variant, monkeypatch):
    monkeypatch.setattr(scan_reference, "scan", lambda x: SCAN(x, variant.name))

    @variant.examples(40)
    @given(
        heads=st.sampled_from([1, 2, 6]),
        dim=st.sampled_from([3, 16, 33, 48]),
        n=st.sampled_from([1, 5, 16, 40]),
        groups=st.sampled_from([1, 3]),
        dtypes=dtypes_of_x_and_state(variant),
        absent=st.sets(st.sampled_from(["D", "z", "dt_bias"])),
        slots=st.none() | st.permutations([-1, 0, 3]),
        as_mamba_2=st.booleans(),
    )
    def check(heads, dim, n, groups, dtypes, absent, slots, as_mamba_2):
        groups = 1 if heads * dim % groups else groups
        x = scan_cases.draw_step((3, heads, dim), n, groups, 3 if slots is None else 4, dtypes[0])
        x |= dict.fromkeys(absent) | {"state": x["state"].to(dtypes[1]), "C": x["C"][:, :1]}
        if slots is not None:
            x["state_batch_indices"] = torch.tensor(slots, dtype=torch.int32)
        x = ScanStepInputs(**variant.put(x))
        if as_mamba_2:
            x = x._replace(A=x.A[:, :1, :1].expand_as(x.A), dt=x.dt[..., :1].expand_as(x.dt))
        assert_same_bits(SCAN_STEP, x, variant, scan_reference.step)

    check()


@each_kernel
def test_a_convolution_step_has_the_bits_of_the_convolution(variant, monkeypatch):
    monkeypatch.setattr(conv_reference, "conv", lambda x: CONV(x, variant.name))

    @variant.examples(60)
    @given(
        length=st.sampled_from([0, 1, 1, 2, 5, 9 if variant.interpreted else 70]),
        dim=st.sampled_from([1, 32, 35]),
        width=st.integers(1, 4),
        spare=st.sampled_from([0, 1, 1, 17]),
        dtypes=dtypes_of_x_and_state(variant),
        starts=st.none() | st.lists(st.integers(-9, 99), min_size=3, max_size=3),
        slots=st.none() | st.permutations([-1, 0, 3]),
    )
    def check(length, dim, width, spare, dtypes, starts, slots):
        x = conv_cases.draw((3, length, dim), width, dtypes[0])
        del x["initial_state"]
        shape = (3 if slots is None else 4, dim, width - 1 + spare)
        x["conv_state"] = torch.randn(shape, dtype=dtypes[1])
        for name, values in (("cache_seqlens", starts), ("conv_state_indices", slots)):
            x[name] = None if values is None else torch.tensor(values)
        assert_same_bits(CONV_STEP, ConvStepInputs(**variant.put(x)), variant, conv_reference.step)

    check()


@each_step
def test_sequences_that_share_a_slot_all_start_from_its_old_state(operator, draw, indices):
    vx.set_num_threads(3)
    shape = (8, 2, 4096)
    x = draw(shape, slots=2) | {indices: torch.tensor([1, 0, 1, 1, -1, 0, 1, 1])}
    apart = x | {operator.states[0]: x[operator.states[0]][x[indices]], indices: None}
    y, want = (operator(operator.inputs.type(**each)) for each in (x, apart))
    assert torch.equal(y[x[indices] >= 0], want[x[indices] >= 0])
    assert torch.equal(x[operator.states[0]], apart[operator.states[0]][[5, 7]])


@each_step
@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_on_a_gpu_sequences_that_share_a_slot_give_nan(kernel, operator, draw, indices):
    given = draw((5, 2, 6), slots=3) | {indices: torch.tensor([1, -1, 2, 1, -1])}
    x = operator.inputs.type(**kernel.put(given))
    state = getattr(x, operator.states[0])
    before = state.clone()
    y = operator(x, kernel.name)
    assert y.isnan().flatten(1).all(1).tolist() == [True, False, False, True, False]
    assert torch.equal(state[:2], before[:2]) and not torch.equal(state[2], before[2])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_update_functions_refuse_a_repeated_index(compiled):
    x, weight, state = torch.ones(4, 6), torch.ones(6, 3), torch.zeros(3, 6, 3)
    updates = {
        "conv_state_indices": lambda rows: mamba.causal_conv1d_update(
            x, state, weight, conv_state_indices=rows
        ),
        "state_batch_indices": lambda rows: mamba.selective_state_update(
            state, x, x, weight, x[:, :3], x[:, :3], state_batch_indices=rows
        ),
    }
    for name, update in updates.items():
        update = torch.compile(update, fullgraph=True, backend="eager") if compiled else update
        with pytest.raises(RuntimeError if compiled else ValueError, match=f"{name} has an index"):
            update(torch.tensor([1, -1, 0, 1]))
        assert not state[1].any()
        assert update(torch.tensor([-1, 2, -1, 0]))[1].all()


@each_step
def test_an_index_past_the_pool_changes_nothing(kernel, operator, draw, indices):
    x = operator.inputs.type(**kernel.put(draw() | {indices: torch.tensor([3, -1, 4])}))
    before = getattr(x, operator.states[0]).clone()
    if kernel.device == "cpu":
        with pytest.raises(ValueError, match=f"{indices} reaches 4, but there are 3 states"):
            operator(x, kernel.name)
    else:
        assert operator(x, kernel.name)[::2].isnan().all()
    assert torch.equal(getattr(x, operator.states[0]), before)


@each_step
def test_an_expanded_state_is_refused(kernel, operator, draw, indices):
    x = kernel.put(draw())
    x[operator.states[0]] = x[operator.states[0]][:1].expand_as(x[operator.states[0]])
    with pytest.raises(ValueError, match=f"{operator.states[0]} has elements that share memory"):
        operator(operator.inputs.type(**x), kernel.name)


@each_step
def test_a_state_that_stores_minus_its_values(operator, draw, indices):
    x = draw()
    view = torch.complex(x[operator.states[0]], -x[operator.states[0]]).conj().imag
    y = operator(operator.inputs.type(**x | {operator.states[0]: view}))
    assert_near(y, operator(operator.inputs.type(**x)))
    assert_near(view, x[operator.states[0]])


@each_step
def test_autograd_notices_that_a_saved_state_changed(kernel, operator, draw, indices):
    x = kernel.put(draw())
    with torch.enable_grad():
        loss = (x[operator.states[0]] * kernel.put(torch.ones(1)).requires_grad_()).sum()
    operator(operator.inputs.type(**x), kernel.name)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_step
def test_opcheck(kernel, operator, draw, indices):
    x = operator.inputs.type(**kernel.put(draw(slots=5) | {indices: torch.tensor([4, -1, 0])}))
    torch.library.opcheck(operator.op, (kernel.name, *x))


def decode(state, history, x, A, weight, indices=None):
    u = mamba.causal_conv1d_update(x, history, weight, None, "silu", conv_state_indices=indices)
    return mamba.selective_state_update(
        state, u, x, A, u[:, :3], x[:, :3], dt_softplus=True, state_batch_indices=indices
    )


def decoding_arguments(backend, *samples):
    torch.manual_seed(0)
    shapes = [(*samples, 2, 8, 3), (*samples, 2, 8, 4), (*samples, 2, 8), (8, 3), (8, 4)]
    return [backend.put(-torch.rand(shape)) for shape in shapes]


@pytest.mark.parametrize("indices", [None, [1, -1]])
def test_decoding_compiles(auto, indices):
    torch.compiler.reset()
    got, want = decoding_arguments(auto), decoding_arguments(auto)
    indices = indices and auto.put(torch.tensor(indices))
    assert_near(torch.compile(decode, fullgraph=True)(*got, indices), decode(*want, indices))
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


def test_decoding_under_vmap(auto):
    got, want = decoding_arguments(auto, 3), decoding_arguments(auto, 3)
    y = torch.vmap(decode, (0, 0, 0, None, None))(*got)
    assert_near(y, torch.stack([decode(*(x[i] for x in want[:3]), *want[3:]) for i in range(3)]))
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
@pytest.mark.parametrize("indices", [None, [1, -1]])
def test_each_update_is_one_launch_and_nothing_else(auto, kernel, indices, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from vortex_rs.torch._backends.triton import launch
    from vortex_rs.torch._ops.framework import modes

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view and "empty" not in str(function):
                calls.append(function)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(launch, "launch", lambda kernel, *_, **__: calls.append("launch"))
    monkeypatch.setattr(modes, "can_bypass_dispatcher", lambda _: True)
    arguments = [tensor.to("meta") for tensor in decoding_arguments(auto)]
    indices = indices and torch.tensor(indices, device="meta")
    with Recorder():
        decode(*arguments, indices)
    assert calls == ["launch", "launch"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["selective_state_update", "causal_conv1d_update"])
@torch.enable_grad()
def test_a_gradient_through_an_update_is_refused(name, compiled):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, requires_grad=True), torch.randn(6, 3)

    def update(x, state):
        if name == "causal_conv1d_update":
            return x + mamba.causal_conv1d_update(x, state, weight)
        return x + mamba.selective_state_update(state, x, x, weight, x[:, :3], x[:, 3:])

    with torch.no_grad():
        want = update(x, torch.ones(2, 6, 3))
    update = torch.compile(update, fullgraph=True, backend="aot_eager") if compiled else update
    got = update(x, state := torch.ones(2, 6, 3))
    assert torch.equal(got, want) and not state.requires_grad
    with pytest.raises(RuntimeError, match=f"{name} has no gradient.*initial_state"):
        got.sum().backward()
