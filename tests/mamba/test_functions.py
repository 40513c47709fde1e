"""`vortex_rs.mamba`'s functions, against the formulas in their own layouts."""

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs import mamba
from vortex_rs.torch import use_backend

BATCH, DIM, LENGTH, N = 2, 18, 21, 3
LAYOUTS = {"constant": (DIM, N), "shared": (BATCH, N, LENGTH), "grouped": (BATCH, 2, N, LENGTH)}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def formula(u, delta, A, B, C, D, z, bias, softplus, return_state, h=0):
    def per_channel(matrix):
        if matrix.ndim == 2:
            return matrix[None, :, :, None].expand(-1, -1, -1, u.shape[2])
        grouped = matrix[:, None] if matrix.ndim == 3 else matrix
        return grouped.repeat_interleave(u.shape[1] // grouped.shape[1], 1)

    dt, B, C, ys = functional.softplus(delta + bias[:, None]), per_channel(B), per_channel(C), []
    for t in range(u.shape[2]):
        h = (dt[..., t, None] * A).exp() * h + (dt * u)[..., t, None] * B[..., t]
        ys.append((C[..., t] * h).sum(-1))
    return (torch.stack(ys, -1) + D[:, None] * u) * functional.silu(z), h


def scan_inputs(b="shared", c="shared", length=LENGTH):
    series = (BATCH, DIM, length)
    shapes = [series, series, (DIM, N), LAYOUTS[b], LAYOUTS[c], (DIM,), series, (DIM,)]
    tensors = [torch.randn(shape) for shape in shapes]
    tensors[2] = -tensors[2].exp()
    return tensors


def assert_same_with_gradients(auto, ours, theirs, tensors):
    found = []
    for function, convert in ((ours, auto.put), (theirs, torch.Tensor.double)):
        inputs = [convert(tensor).detach().requires_grad_() for tensor in tensors]
        results = function(*inputs)
        found.append([*results, *torch.autograd.grad(sum(r.sin().sum() for r in results), inputs)])
    for pair in zip(*found, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("c", LAYOUTS)
@pytest.mark.parametrize("b", LAYOUTS)
def test_scan(auto, b, c):
    ours, theirs = (lambda *x, f=f: f(*x, True, True) for f in (mamba.selective_scan_fn, formula))
    assert_same_with_gradients(auto, ours, theirs, scan_inputs(b, c))


@pytest.mark.parametrize("b", ["constant", "shared"])
def test_the_result_is_like_u(auto, b):
    u, delta, *rest = map(auto.put, scan_inputs(b)[:5])
    y = mamba.selective_scan_fn(u.bfloat16(), delta.abs(), *rest)
    assert (y.shape, y.dtype, y.is_contiguous()) == (u.shape, torch.bfloat16, True)


@pytest.mark.parametrize("indices", [None, [3, 1], [-1, 0], [-1, -1]])
@pytest.mark.parametrize("heads", [(DIM,), (6, 3)])
def test_state_update(auto, heads, indices):
    u, delta, A, B, C, D, z, bias = scan_inputs("grouped", "grouped", 1)
    rows = torch.tensor(indices or [0, 1])
    pool, real = torch.randn(4 if indices else BATCH, DIM, N), rows >= 0
    y, after = formula(u, delta, A, B, C, D, z, bias, True, True, pool[rows])
    state = auto.put(pool.clone()).unflatten(1, heads)
    x, dt, z = (each.view(BATCH, *heads) for each in (u, delta, z))
    rest = (A.view(*heads, N), B[..., 0], C[..., 0], D.view(heads), z, bias.view(heads), True)
    got = mamba.selective_state_update(state, *map(auto.put, (x, dt, *rest, indices and rows)))
    pool[rows[real]] = after[real]
    assert_near(got, (y * real[:, None, None]).view(x.shape))
    assert_near(state.flatten(1, -2), pool)


def convolved(x, weight, bias, history):
    whole = torch.cat([history, x], -1)
    y = functional.conv1d(whole, weight[:, None], bias, groups=DIM)
    return functional.silu(y[..., y.shape[2] - x.shape[2] :]), whole[..., x.shape[2] :]


def conv_inputs(length=LENGTH, kept=3):
    shapes = [(BATCH, DIM, length), (DIM, 4), (DIM,), (BATCH, DIM, kept)]
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("length", [2, LENGTH])
def test_conv_writes_its_final_states_over_the_initial_ones(auto, length):
    def ours(x, weight, bias, history):
        state = history.clone()
        y, final = mamba.causal_conv1d_fn(x, weight, bias, None, state, True, state, "swish")
        assert final is state
        return y, final

    assert_same_with_gradients(auto, ours, convolved, conv_inputs(length))


def test_seq_idx_keeps_documents_apart(auto):
    sizes, ids = [7, 1, 4, 2, 7], torch.tensor([0, 1, 2, -1, 3], dtype=torch.int32)
    seq_idx = auto.put(ids.repeat_interleave(torch.tensor(sizes)).expand(BATCH, -1))

    def theirs(x, weight, bias, history):
        parts = zip(x.split(sizes, -1), ids, strict=True)
        return [
            torch.cat(
                [convolved(p, weight, bias, history * (i == 0))[0] * (i >= 0) for p, i in parts], -1
            )
        ]

    def ours(x, weight, bias, history):
        return [mamba.causal_conv1d_fn(x, weight, bias, seq_idx, history, activation="silu")]

    assert_same_with_gradients(auto, ours, theirs, conv_inputs())


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("length", "kept"), [(1, 3), (1, 4), (2, 7), (6, 4)])
def test_conv_update(auto, length, kept, ring):
    x, weight, bias, history = conv_inputs(length, kept)
    y, after = convolved(x, weight, bias, history)
    starts = torch.tensor([9, 2], dtype=torch.int32) if ring else None

    def stored(ordered, written):
        rows = zip(ordered, starts.tolist(), strict=True) if ring else None
        return torch.stack([row.roll(at + written, -1) for row, at in rows]) if ring else ordered

    x, y = (each.squeeze(-1) for each in (x, y))
    state = auto.put(stored(history, 0).clone())
    rest = [auto.put(each) for each in (weight, bias, "silu", starts)]
    assert_near(mamba.causal_conv1d_update(auto.put(x), state, *rest), y)
    assert torch.equal(state.cpu(), stored(after, length))

    pool = auto.put(stored(history, 0).flip(0))
    got = mamba.causal_conv1d_update(auto.put(x), pool, *rest, auto.put(torch.tensor([1, -1])))
    assert_near(got[0], y[0])
    assert not got[1].any()
    assert torch.equal(pool.cpu(), torch.stack([stored(history, 0)[1], stored(after, length)[0]]))


def test_bad_arguments_leave_the_state_alone():
    (u, delta, A, B, C, *_), (x, weight, _, history) = scan_inputs(), conv_inputs()
    state, before = torch.ones(BATCH, DIM, N), history.clone()
    step = (u[..., 0], delta[..., 0], A, B[..., 0], C[..., 0])
    for call, message in [
        (lambda: mamba.selective_scan_fn(u, delta, A * 1j, B, C), "complex A is not supported"),
        (lambda: mamba.selective_scan_fn(u, delta, A, B.mT, C), r"B has.*n=3, length=21\)"),
        (lambda: mamba.selective_scan_fn(u, delta.mT, A, B, C), "delta has shape"),
        (lambda: mamba.selective_state_update(state[:1], *step), "state has shape"),
        (
            lambda: mamba.selective_state_update(
                state, *step, state_batch_indices=torch.tensor([0, 2])
            ),
            "reaches 2",
        ),
        (lambda: mamba.causal_conv1d_fn(x, weight[:, None]), "weight has shape"),
        (lambda: mamba.causal_conv1d_fn(x, weight, seq_idx=x[:, 0]), "seq_idx is not"),
        (lambda: mamba.causal_conv1d_update(x, history[..., :2], weight), "state_len=2"),
        (lambda: mamba.causal_conv1d_update(x, history, weight, activation="relu"), "'relu'"),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            call()
    assert torch.equal(history, before)
    assert (state == 1).all()


@pytest.mark.parametrize("constant", [False, True])
def test_the_scan_has_the_strides_of_mamba_ssm(backend, constant):
    plain = backend.put(torch.rand(2, 4, 3))
    channels_last, dim_first = (
        plain.mT.contiguous().mT,
        plain.transpose(0, 1).contiguous().transpose(0, 1),
    )
    A, B = -plain[0, :, :2], plain[0, :, :2] if constant else plain[:, :2]
    with use_backend(backend.name):
        want = mamba.selective_scan_fn(plain, plain, A, B, B, z=plain)
        for u, delta, z, like in [
            (channels_last, channels_last, channels_last, plain),
            (channels_last, dim_first, plain, plain),
            (plain, plain, dim_first, dim_first),
            (plain, dim_first, None, dim_first),
        ]:
            y = mamba.selective_scan_fn(u, delta, A, B, B, z=z)
            assert y.stride() == like.stride()
            if z is not None:
                assert_near(y, want)


def test_a_step_takes_the_first_rows_of_a_larger_state():
    state, (x, dt), (B, C) = torch.randn(4, 6, 3), torch.rand(2, 2, 6), torch.randn(2, 2, 3)
    want, given = state.clone(), (x, dt, -torch.rand(6, 3), B, C)
    y = mamba.selective_state_update(want, *given, state_batch_indices=torch.arange(2))
    assert torch.equal(mamba.selective_state_update(state, *given), y) and torch.equal(state, want)
