"""`vortex_rs.mamba`'s functions for Mamba-2, against formulas and against each other."""

import itertools

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near, results_and_gradients
from vortex_rs import mamba
from vortex_rs.torch import ssd_scan
from vortex_rs.torch._ops.ssd.cases import draw

BOUNDS = [0, 5, 5, 6, 47, 70]
SEQ_IDX = torch.arange(5).repeat_interleave(torch.tensor(BOUNDS).diff())[None].int()
SERIES = ("x", "dt", "B", "C", "z")


def packed():
    arguments = draw((1, 70, 4, 3), 5, groups=2)
    return arguments, arguments.pop("initial_state")


def test_the_arguments_come_in_mamba_ssms_order():
    a, state = packed()
    positional = [a[name] for name in ("x", "dt", "A", "B", "C")]
    rest = [a["D"], a["z"], a["dt_bias"], state, None, None, True, (0.2, 1.0)]
    want = ssd_scan(**a, initial_state=state, dt_limit=(0.2, 1.0))
    assert torch.equal(mamba.mamba_chunk_scan_combined(*positional, 256, *rest), want[0])
    assert torch.equal(mamba.mamba_chunk_scan_combined(*positional, 8, *rest, True)[1], want[1])


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("seq_idx", [None, SEQ_IDX])
def test_packed_documents_give_what_each_gives_alone(seq_idx, varlen):
    (a, first), ys, states = packed(), [], []
    for start, end in itertools.pairwise(BOUNDS):
        part = a | {name: a[name][:, start:end] for name in SERIES}
        y, state = ssd_scan(**part, initial_state=None if start else first)
        ys.append(y)
        states.append(state)
    got = mamba.mamba_chunk_scan_combined(
        **a,
        chunk_size=16,
        initial_states=first,
        seq_idx=seq_idx,
        cu_seqlens=torch.tensor(BOUNDS),
        return_final_states=True,
        return_varlen_states=varlen,
    )
    want = [torch.cat(ys, 1), states[-1], torch.cat(states)][: 2 + varlen]
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


def test_steps_after_the_last_document_are_in_no_state():
    options = packed()[0] | {"chunk_size": 8, "return_varlen_states": True}
    y, states = mamba.mamba_chunk_scan_combined(**options, cu_seqlens=torch.tensor(BOUNDS))
    short = mamba.mamba_chunk_scan_combined(**options, cu_seqlens=torch.tensor(BOUNDS[:-1]))
    assert torch.equal(short[0], y) and torch.equal(short[1], states[:-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens": None}, "cu_seqlens is None"),
        ({"cu_seqlens": torch.tensor([0, 71])}, "cu_seqlens is.*0 to 70"),
        ({"cu_seqlens": torch.tensor([0, 9, 5, 70])}, "cu_seqlens is"),
        ({"seq_idx": SEQ_IDX[0]}, "seq_idx has shape"),
        ({"dt": torch.ones(1, 71, 4)}, r"dt has shape \(1, 71, 4\)"),
        ({"initial_states": torch.ones(5, 4, 3, 5)}, "initial_states has shape"),
    ],
)
def test_bad_arguments_of_the_scan(changes, message):
    options = {"chunk_size": 8, "cu_seqlens": torch.tensor(BOUNDS), "return_varlen_states": True}
    with pytest.raises(ValueError, match=message):
        mamba.mamba_chunk_scan_combined(**packed()[0] | options | changes)


def layer(mlp=0):
    """4 heads of 3 channels, and 2 groups of 5 states."""
    torch.manual_seed(0)
    shapes = {"zxbcdt": (1, 70, 2 * mlp + 48), "conv1d_weight": (32, 4), "conv1d_bias": (32,)}
    shapes |= {"dt_bias": (4,), "A": (4,), "D": (4,), "rmsnorm_weight": (12,)}
    shapes |= {"outproj_weight": (7, mlp + 12), "outproj_bias": (7,)}
    x = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    return x | {"A": -x["A"].abs(), "chunk_size": 8, "headdim": 3, "ngroups": 2}


def formula(zxbcdt, rmsnorm_weight, norm_before_gate, **a):
    mlp = (zxbcdt.shape[2] - 48) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([mlp, mlp, 12, 32, 4], 2)
    xBC = functional.conv1d(
        functional.pad(xBC.mT, (3, 0)), a["conv1d_weight"][:, None], a["conv1d_bias"], groups=32
    )
    x, B, C = functional.silu(xBC.mT).split([12, 10, 10], 2)
    x, B, C = x.unflatten(2, (4, 3)), B.unflatten(2, (2, 5)), C.unflatten(2, (2, 5))
    dt = functional.softplus(dt + a["dt_bias"])
    y, state = ssd_scan(x, dt, a["A"], B, C, a["D"], backend="reference")

    def norm(y):
        if rmsnorm_weight is None:
            return y
        return functional.rms_norm(y.unflatten(2, (2, 6)), [6], eps=0.1).flatten(2) * rmsnorm_weight

    y, gate = y.flatten(2), functional.silu(z)
    y = norm(y) * gate if norm_before_gate else norm(y * gate)
    y = torch.cat([functional.silu(z0) * x0, y], 2)
    return functional.linear(y, a["outproj_weight"], a["outproj_bias"]), state


@pytest.mark.parametrize("mlp", [0, 5])
@pytest.mark.parametrize("norm", ["none", "before the gate", "after the gate"])
def test_the_whole_layer(norm, mlp):
    a = layer(mlp) | {"norm_before_gate": "before" in norm, "rmsnorm_eps": 0.1}
    a |= {"return_final_states": True} | ({"rmsnorm_weight": None} if norm == "none" else {})
    got = results_and_gradients(mamba.mamba_split_conv1d_scan_combined, a)
    for pair in zip(got, results_and_gradients(formula, a), strict=True):
        assert_near(*pair)


def test_the_whole_layer_keeps_documents_apart():
    a, run = layer(), mamba.mamba_split_conv1d_scan_combined
    parts = a["zxbcdt"].tensor_split(BOUNDS[1:-1], 1)
    assert_near(run(**a, seq_idx=SEQ_IDX), torch.cat([run(**a | {"zxbcdt": x}) for x in parts], 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"headdim": None}, "headdim is None"),
        ({"ngroups": 3}, "ngroups is 3.*heads=4"),
        ({"zxbcdt": torch.ones(1, 70, 49)}, "zxbcdt has 49 channels"),
        ({"conv1d_weight": torch.ones(31, 4)}, "conv1d_weight has 31 channels"),
        ({"rmsnorm_weight": torch.ones(6)}, "rmsnorm_weight has shape"),
        ({"outproj_weight": None}, "outproj_bias is given without"),
    ],
)
def test_bad_arguments_of_the_whole_layer(changes, message):
    with pytest.raises(ValueError, match=message):
        mamba.mamba_split_conv1d_scan_combined(**layer() | changes)


@pytest.mark.parametrize("is_expanded", [True, False])
def test_decoding_continues_the_scan(auto, is_expanded, monkeypatch):
    a = auto.put(draw((2, 4, 4, 3), 20, groups=2))
    want, want_state = ssd_scan(**a, backend="reference")
    if is_expanded:
        monkeypatch.setattr(mamba._scan, "SCAN_STEP", None)

    def spread(tensor, *sizes):
        wide = tensor[(..., *[None] * len(sizes))].expand(*tensor.shape, *sizes)
        return wide if is_expanded else wide.contiguous()

    state, A = a["initial_state"], spread(a["A"], 3, 20)
    for t in range(4):
        x, dt, B, C, z = (a[name][:, t] for name in SERIES)
        rest = spread(a["D"], 3), z, spread(a["dt_bias"], 3), True
        y = mamba.selective_state_update(state, x, spread(dt, 3), A, B, C, *rest)
        assert_near(y, want[:, t])
    assert_near(state, want_state)


def test_initial_states_belong_to_the_first_document_whatever_its_index():
    x, B, first = torch.randn(1, 6, 2, 3), torch.randn(1, 6, 1, 4), torch.randn(1, 2, 3, 4)
    given = x, torch.rand(1, 6, 2), -torch.rand(2), B, B, 4
    y = mamba.mamba_chunk_scan_combined(*given, initial_states=first, seq_idx=torch.full((1, 6), 3))
    assert_near(y, mamba.mamba_chunk_scan_combined(*given, initial_states=first))
