"""`Mamba3`, against a float64 loop over its definition, and whole against in parts."""

import copy
import math

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_all_near, assert_near
from tests.mamba.test_layers import in_parts, with_gradients
from vortex_rs.mamba import InferenceParams, Mamba3, MambaConfig, MambaLMHeadModel, compat

OPTIONS = [{}, {"ngroups": 2, "rope_fraction": 1.0}, {"is_outproj_norm": True, "d_state": 11}]
each_kind = pytest.mark.parametrize("options", OPTIONS, ids=str)


def make(**options):
    torch.manual_seed(0)
    layer = Mamba3(12, **{"d_state": 10, "headdim": 4, "layer_idx": 0, "dt_max": 0.5} | options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return layer


class Loop(torch.nn.Module):
    """One step at a time, in float64. It takes a pair of states as one complex number."""

    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer).double()

    def forward(self, u):
        m, ys = self.layer, []
        heads, n, groups, count = m.nheads, m.d_state, m.num_bc_heads, m.num_rope_angles
        widths = [m.d_inner] * 2 + [groups * n] * 2 + [heads] * 3 + [count]
        self.state = self.term = self.angle = 0

        def rms(x, weight):
            return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

        def key(given, norm, bias):
            x = rms(given.view(len(u), groups, n), norm.weight)
            x = x.repeat_interleave(heads // groups, 1) + bias[:, 0]
            pairs = torch.complex(x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2])
            turned = torch.view_as_real(pairs * torch.exp(1j * self.angle)).flatten(2)
            return torch.cat([turned, x[..., 2 * count :]], -1)

        for token in (u.double() @ m.in_proj.weight.T).unbind(1):
            z, v, B, C, dt, A, trap, rates = token.split(widths, -1)
            z, v = z.view(len(u), heads, -1), v.view(len(u), heads, -1)
            dt = functional.softplus(dt + m.dt_bias)[..., None, None]
            A = (A.clamp(min=0) + 1 / (1 - A.clamp(max=0))).clamp(min=m.A_floor)[..., None, None]
            self.angle = self.angle + math.pi * rates.tanh()[:, None] * dt[..., 0]
            k, q = key(B, m.B_norm, m.B_bias), key(C, m.C_norm, m.C_bias)
            share, decay = trap.sigmoid()[..., None, None], torch.exp(-A * dt)
            self.state = decay * (self.state + (1 - share) * dt * self.term)
            self.term = v[..., None] * k[:, :, None]
            self.state = self.state + share * dt * self.term
            y = (self.state * q[:, :, None]).sum(-1) + m.D[:, None] * v
            y = rms(y, m.norm.weight.view(heads, -1)) if m.is_outproj_norm else y
            ys.append((y * functional.silu(z)).flatten(1))
        return torch.stack(ys, 1) @ m.out_proj.weight.T


@each_kind
def test_results_and_gradients_are_the_loops(options):
    layer, x = make(**options), torch.randn(2, 71, 12)
    assert_all_near(with_gradients(layer, x), with_gradients(Loop(layer), x))


@pytest.mark.parametrize("bias", [-120, -12, 6])
def test_tiny_and_large_steps(bias):
    layer, x = make(), torch.randn(1, 40, 12)
    layer.dt_bias.data[::2] = bias
    assert_all_near(with_gradients(layer, x), with_gradients(Loop(layer), x))


@torch.no_grad()
def test_the_angles_keep_their_digits_over_a_long_sequence():
    layer, x = make(), torch.randn(1, 1, 12) + 0.1 * torch.randn(1, 2000, 12)
    assert_near(layer(x), Loop(layer)(x))


@each_kind
@pytest.mark.parametrize("has_gradient", [False, True])
def test_any_split_gives_the_same_results_and_the_definitions_states(options, has_gradient):
    layer, x = make(**options), torch.randn(2, 11, 12, requires_grad=True)
    with torch.set_grad_enabled(has_gradient):
        y, (angle, state, k, v) = in_parts(layer, x, [5, 6, 6, 11])
    want = (loop := Loop(layer))(x)
    assert_all_near([y, state, v[..., None] * k[:, 0, :, None]], [want, loop.state, loop.term])
    assert_near(angle.cos(), loop.angle.cos())
    if has_gradient:
        assert_all_near(*(torch.autograd.grad(each[:, -1].sum(), x) for each in (y, want)))


@torch.no_grad()
def test_step_updates_the_states_in_place():
    layer, x = make(), torch.randn(2, 6, 12)
    states = layer.allocate_inference_cache(2, 6)
    assert [each.shape[1:] for each in states] == [(6, 2), (6, 4, 10), (1, 6, 10), (6, 4)]
    steps = [layer.step(token, *states) for token in x.unbind(1)]
    assert_near(torch.stack([each[0] for each in steps], 1), layer(x))
    assert all(given is kept for given, kept in zip(steps[-1][1:], states, strict=True))
    with pytest.raises(ValueError, match="angle_state has shape"):
        layer.step(x[:1, 0], *states)


@torch.no_grad()
def test_nothing_reaches_an_earlier_step_or_another_document():
    layer, x = make(), torch.randn(1, 12, 12)
    seq_idx = torch.tensor([[0, 0, 0, 1, 1, -1, 1, 1, -1, 2, 2, 2]])
    want = layer(x, seq_idx=seq_idx)
    for document in range(3):
        assert_near(want[seq_idx == document], layer(x[seq_idx == document][None])[0])
    x[0, [2, 5, 8, 11]] = torch.nan
    same = [0, 1, 3, 4, 6, 7, 9, 10]
    assert_near(layer(x, seq_idx=seq_idx)[0, same], want[0, same], 1e-6)


@torch.no_grad()
def test_each_packed_document_continues_from_its_own_states():
    layer, x, bounds = make(), torch.randn(1, 9, 12), torch.tensor([0, 4, 9])
    params, later = InferenceParams(20, 2), torch.randn(2, 1, 12)
    y = layer(x, cu_seqlens=bounds, inference_params=params)
    assert_near(layer(x, cu_seqlens=bounds), y)
    params.seqlen_offset = 5
    parts = zip(x.split([4, 5], 1), later[:, None], strict=True)
    want = torch.cat([layer(torch.cat(pair, 1))[:, -1:] for pair in parts])
    assert_near(layer(later, inference_params=params), want)


def test_the_function_takes_the_originals_layouts():
    layer, u = make(ngroups=2), torch.randn(2, 9, 12)
    z, v, B, C, dt, A, trap, rates = layer.in_proj(u).split(layer._widths(), -1)
    dt = functional.softplus(dt + layer.dt_bias).mT
    series = {
        "Q": layer.C_norm(C.view(2, 9, 2, 10)),
        "K": layer.B_norm(B.view(2, 9, 2, 10)),
        "V": v.view(2, 9, 6, 4),
        "Z": z.view(2, 9, 6, 4),
        "Angles": rates[:, :, None].expand(-1, -1, 6, -1),
    }
    by_time = {"ADT": -compat.heavy_tail_activation(A).mT * dt, "DT": dt, "Trap": trap.mT}
    shared = {"Q_bias": layer.C_bias[:, 0], "K_bias": layer.B_bias[:, 0], "D": layer.D}
    ys, states = [], None
    for steps in (slice(4), slice(4, None)):
        given = {name: x[:, steps] for name, x in series.items()}
        given |= {name: x[..., steps] for name, x in by_time.items()}
        y, *states = compat.mamba3_siso_combined(
            **given, **shared, Input_States=states, return_final_states=True
        )
        ys.append(y)
    assert_near(layer.out_proj(torch.cat(ys, 1).flatten(2)), Loop(layer)(u))


def test_half_precision_and_autocast():
    layer, x = make(), torch.randn(2, 20, 12)
    want = layer(x)
    with torch.autocast("cpu"):
        assert_near(layer(x), want, 0.05)
    assert_near(layer.bfloat16()(x.bfloat16()), want, 0.05)


def test_a_language_model_generates_what_it_predicts():
    torch.manual_seed(0)
    ssm_cfg = {"layer": "Mamba3", "d_state": 8, "headdim": 8}
    model = MambaLMHeadModel(MambaConfig(16, 0, 2, 40, ssm_cfg))
    found = model.generate(
        torch.tensor([[1, 2]]), 9, 0, return_dict_in_generate=True, output_scores=True
    )
    assert_near(torch.stack(found.scores, 1), model(found.sequences).logits[:, 1:-1])


def test_the_multi_input_form_is_refused():
    with pytest.raises(NotImplementedError, match=r"is_mimo is True.*single-input"):
        Mamba3(64, is_mimo=True)
