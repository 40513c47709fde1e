"""The decoding steps agree with the sequence kernels, and work through `vortex_rs.mamba`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vortex_rs as vx
from tests.checks import assert_near
from vortex_rs import mamba
from vortex_rs.torch._ops import CONV, CONV_STEP, SCAN, SCAN_STEP, ConvStepInputs, ScanStepInputs
from vortex_rs.torch._ops.conv import cases as conv_cases
from vortex_rs.torch._ops.conv import reference as conv_reference
from vortex_rs.torch._ops.scan import cases as scan_cases
from vortex_rs.torch._ops.scan import reference as scan_reference

each_kernel = pytest.mark.parametrize(
    "variant",
    [*(f"rust-{isa}" for isa in vx._native.available_isas()), "triton-whole"],
    indirect=True,
)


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
    (name,) = operator.states
    want = through_sequences(x._replace(**{name: getattr(x, name).clone()}))
    y = operator(x, backend.name)
    for pair in zip((y, getattr(x, name)), want, strict=True):
        if backend.device == "cuda":
            # A card adds up in an order that depends on the layout that its compiler chose.
            assert_near(*pair)
        else:
            assert torch.equal(*pair)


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


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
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
@pytest.mark.slow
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


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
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
