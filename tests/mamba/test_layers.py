"""`Mamba` and `Mamba2`: against transformers' mixers, whose parameters have the same names, and
whole against in parts.
"""

import copy
import itertools
import math

import pytest
import torch
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs.mamba import (
    InferenceParams,
    Mamba,
    Mamba2,
    mamba_split_conv1d_scan_combined,
)
from vortex_rs.mamba._nn import mixer
from vortex_rs.torch import use_backend

SECOND = {"d_state": 5, "headdim": 4}
LAYERS = {
    "first": (Mamba, {"d_state": 5}),
    "first-odd": (Mamba, {"d_conv": 1, "expand": 1.5, "bias": True, "conv_bias": False}),
    "second": (Mamba2, SECOND),
    "second-mlp": (Mamba2, SECOND | {"d_ssm": 16, "ngroups": 2, "norm_before_gate": True}),
    "second-bare": (Mamba2, SECOND | {"rmsnorm": False, "D_has_hdim": True, "d_conv": 2}),
    "second-limited": (Mamba2, SECOND | {"dt_limit": [0.05, 0.08]}),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
both_kinds = pytest.mark.parametrize("name", ["first", "second"])


def make(name, **changes):
    """With weights large enough that the scan matters."""
    torch.manual_seed(0)
    kind, options = LAYERS[name]
    layer = kind(12, **{"layer_idx": 0} | options | changes)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return layer


def in_parts(layer, x, ends, params=None, **series):
    params, ys = params or InferenceParams(100, len(x)), []
    for start, end in itertools.pairwise([0, *ends]):
        part = {name: each[:, start:end] for name, each in series.items()}
        ys.append(layer(x[:, start:end], inference_params=params, **part))
        params.seqlen_offset += end - start
    return torch.cat(ys, 1), params.key_value_memory_dict[0]


def with_gradients(layer, x):
    x = x.clone().requires_grad_()
    y, parameters = layer(x), dict(sorted(layer.named_parameters()))
    return y, *torch.autograd.grad(y.sin().sum(), [x, *parameters.values()])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("mamba", Mamba, {"d_state": 5, "dt_rank": 4}),
        ("mamba2", Mamba2, {"d_state": 17, "headdim": 8, "ngroups": 2}),
    ],
)
def test_it_agrees_with_transformers(auto, family, kind, options, bias):
    build = pytest.importorskip("tests.transformers.families").build
    theirs = build(family, use_bias=bias).backbone.layers[0].mixer
    ours = kind(16, bias=bias, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x = torch.randn(2, 11, 16)
    got = with_gradients(ours.to(auto.device), auto.put(x))
    for value, want in zip(got, with_gradients(theirs, x), strict=True):
        assert_near(value.cpu(), want)


@pytest.mark.parametrize("name", [name for name in LAYERS if "second" in name])
def test_every_option_of_mamba2_agrees_with_the_fused_function(name):
    layer, x = make(name), torch.randn(2, 11, 12)
    want = mamba_split_conv1d_scan_combined(
        layer.in_proj(x),
        layer.conv1d.weight[:, 0],
        layer.conv1d.bias,
        layer.dt_bias,
        -layer.A_log.exp(),
        layer.D.view(-1, 4) if layer.D_has_hdim else layer.D,
        256,
        dt_limit=layer.dt_limit,
        rmsnorm_weight=layer.norm.weight if layer.rmsnorm else None,
        rmsnorm_eps=1e-5,
        outproj_weight=layer.out_proj.weight,
        headdim=4,
        ngroups=layer.ngroups,
        norm_before_gate=layer.norm_before_gate,
    )
    assert_near(layer(x), want)


@each_layer
@pytest.mark.parametrize("grad", [False, True])
def test_stepped_chunked_and_whole_runs_agree(name, grad):
    layer, x = make(name), torch.randn(2, 13, 12)
    with torch.set_grad_enabled(grad):
        whole, states = in_parts(layer, x, [13])
        assert_near(whole, layer(x))
        for ends in (range(1, 14), [2, 3, 3, 9, 10, 13]):
            y, after = in_parts(layer, x, ends)
            for pair in zip((y, *after), (whole, *states), strict=True):
                assert_near(*pair)
    assert not any(state.requires_grad for state in after)


@both_kinds
@torch.no_grad()
def test_step_updates_the_allocated_states_in_place(auto, name):
    layer, x = make(name).to(auto.device), auto.put(torch.randn(2, 5, 12))
    states = layer.allocate_inference_cache(2, 99)
    results = [layer.step(part, *states) for part in x.split([1, 1, 2, 1], 1)]
    assert_near(torch.cat([each[0] for each in results], 1), layer(x))
    assert results[-1][1] is states[0] and results[-1][2] is states[1]
    start = 0 if name == "first" else 24
    last_inputs = layer.in_proj(x)[:, 1:, start : start + states[0].shape[1]]
    assert_near(states[0], last_inputs.mT)
    assert states[1].shape == {"first": (2, 24, 5), "second": (2, 6, 4, 5)}[name]


@both_kinds
def test_an_offset_of_zero_starts_afresh_and_one_prompt_fills_a_batch(name):
    layer, x, params = make(name), torch.randn(1, 3, 12), InferenceParams(9, 2)
    in_parts(layer, torch.full((2, 5, 12), math.nan), [5], params)
    params.reset(9, 2)
    got, want = in_parts(layer, x, [3], params), in_parts(layer, x, [3])
    assert torch.equal(got[0], want[0])
    for state, one in zip(got[1], want[1], strict=True):
        assert torch.equal(state, one.expand_as(state))


@both_kinds
@pytest.mark.parametrize(("most", "batch"), [(2, 2), (8, 2), (4, 4), (1, 1), (3, 1)])
@torch.no_grad()
def test_after_a_reset_the_batch_may_have_any_size(name, most, batch):
    layer, x, params = make(name), torch.randn(batch, 5, 12), InferenceParams(9, 3)
    in_parts(layer, torch.randn(3, 4, 12), [4], params)
    params.reset(8, most)
    got, want = in_parts(layer, x, [3, 4, 5], params), in_parts(layer, x, [3, 4, 5])
    assert all(map(torch.equal, (got[0], *got[1]), (want[0], *want[1])))


@both_kinds
@pytest.mark.parametrize("chosen", ["rust", "reference"])
def test_gradients_pass_through_the_states(name, chosen):
    layer, x = make(name), torch.randn(2, 9, 12)
    leaves = [x.requires_grad_(), *layer.parameters()]
    with use_backend(chosen):
        ys = in_parts(layer, x, [4, 5, 9])[0], layer(x)
    for pair in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in ys), strict=True):
        assert_near(*pair)


@both_kinds
@pytest.mark.parametrize("cut", ["backward", "zeros"])
def test_a_gradient_stops_at_a_finished_backward_pass_or_a_changed_state(name, cut):
    layer, x = make(name), torch.randn(2, 9, 12, requires_grad=True)
    states = layer.allocate_inference_cache(2, 9)
    first = layer.step(x[:, :4], *states)[0]
    if cut == "backward":
        first.sum().backward()
    else:
        for state in states:
            state[0] = 0
    (got,) = torch.autograd.grad(layer.step(x[:, 4:], *states)[0].sum(), x)
    (want,) = torch.autograd.grad(layer(x)[:, 4:].sum(), x)
    assert not got[0, :4].any()
    want[:, :4] *= cut == "zeros"
    assert_near(got[1], want[1])


@both_kinds
@torch.no_grad()
def test_half_precision_decoding_keeps_a_slowly_decaying_state(name):
    layer, x = make(name), torch.randn(1, 1, 12).expand(1, 600, 12).bfloat16()
    layer.A_log.fill_(-6)
    layer.bfloat16()
    want = in_parts(layer, x, [600], InferenceParams(600, 1))[1][1]
    assert_near(in_parts(layer, x, range(1, 601))[1][1], want, 0.02)


@torch.no_grad()
def test_padding_inside_a_document_does_not_split_it():
    layer, x = make("second"), torch.randn(1, 9, 12)
    index = torch.tensor([[0, 0, 0, -1, 0, -1, -1, 0, 0]])
    real = index >= 0
    for ends in ([9], [3, 9], [5, 6, 9]):
        assert_near(in_parts(layer, x, ends, seq_idx=index)[0][real], layer(x[real][None])[0])
    # Either argument can start a document.
    got = layer(x, seq_idx=index, cu_seqlens=torch.tensor([0, 6, 9]))
    assert_near(got[:, 7:], layer(x[:, 7:]))


@pytest.mark.parametrize("has_index", [False, True])
@torch.no_grad()
def test_packed_documents_give_what_each_gives_alone_and_go_on(has_index):
    layer, x, bounds = make("second"), torch.randn(1, 14, 12), [0, 2, 2, 11]
    packing = {"cu_seqlens": torch.tensor(bounds)}
    if has_index:
        packing["seq_idx"] = torch.tensor([[0] * 2 + [2] * 9 + [3] * 3])
    documents = [x[:, start:end] for start, end in itertools.pairwise([*bounds, 14])]
    alone, params = torch.cat([layer(each) for each in documents], 1), InferenceParams(99, 3)
    assert_near(layer(x, **packing), alone)
    assert_near(layer(x[0], seqlen=14, inference_params=params, **packing), alone[0])

    params.seqlen_offset, more = 1, torch.randn(3, 2, 12)
    whole = [layer(torch.cat([documents[i], more[i, None]], 1))[:, -2:] for i in range(3)]
    stepped = layer(more[:, :1], inference_params=params)
    packed = layer(more[None, :, 1], cu_seqlens=torch.arange(4), inference_params=params)
    assert_near(torch.cat([stepped, packed.transpose(0, 1)], 1), torch.cat(whole))


@torch.no_grad()
def test_states_hold_only_the_last_document_and_no_padding():
    layer, x = make("second"), torch.randn(1, 9, 12)
    index = torch.tensor([[0, 0, 0, 0, 0, 1, 1, -1, -1]])
    got, want = in_parts(layer, x, [9], seq_idx=index), in_parts(layer, x[:, 5:7], [2])
    for pair in zip(got[1], want[1], strict=True):
        assert_near(*pair)


@each_layer
@torch.no_grad()
def test_a_long_input_is_taken_in_pieces_unless_a_hook_would_see_them(name, monkeypatch):
    layer, x, seen = make(name), torch.randn(2, 150, 12), []
    whole, inner = layer(x), type(layer)._inner
    monkeypatch.setattr(mixer, "_VALUES_PER_PIECE", 1)
    monkeypatch.setattr(type(layer), "_inner", lambda *a: seen.append(a[1].shape[1]) or inner(*a))
    assert_near(layer(x), whole)
    assert seen == [64, 64, 22]
    own = getattr(layer, "x_proj", layer.conv1d).register_forward_hook
    for register in (own, torch.nn.modules.module.register_module_forward_pre_hook):
        with register(lambda *_: None):
            layer(x)
    assert seen[3:] == [150, 150]


@both_kinds
def test_other_dtypes(name):
    layer, x = make(name), torch.randn(2, 9, 12)
    with use_backend("reference"):
        want = with_gradients(copy.deepcopy(layer).double(), x.double())
    for pair in zip(with_gradients(copy.deepcopy(layer).double(), x.double()), want, strict=True):
        assert_near(*pair)
    with torch.autocast("cpu"), torch.no_grad():
        mixed = in_parts(layer, x, [7, 8, 9])[0]
    with torch.no_grad():
        half, states = in_parts(layer.bfloat16(), x.bfloat16(), [7, 8, 9])
    assert [each.dtype for each in (mixed, half, *states)] == [torch.bfloat16] * 3 + [torch.float32]
    assert_near(mixed, want[0], 0.05)
    assert_near(half, want[0], 0.05)


@both_kinds
@pytest.mark.slow
def test_it_compiles(name):
    layer, x = make(name), torch.randn(2, 9, 12)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for pair in zip(with_gradients(compiled, x), with_gradients(layer, x), strict=True):
        assert_near(*pair)


@both_kinds
def test_it_takes_the_meta_device_and_empty_inputs(name):
    layer, x = make(name), torch.randn(2, 9, 12)
    assert make(name, device="meta")(x.to("meta")).shape == x.shape
    for empty in (x[:0], x[:, :0]):
        assert layer(empty).shape == empty.shape


def test_adapters_on_every_projection_are_used():
    peft = pytest.importorskip("peft")
    targets, x = ["in_proj", "x_proj", "dt_proj", "out_proj"], torch.randn(2, 9, 12)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    layer = peft.get_peft_model(make("first"), config)
    assert_near(layer(x), copy.deepcopy(layer).merge_and_unload()(x))


def test_initial_values():
    torch.manual_seed(0)
    first = Mamba(200, d_state=3, dt_scale=2, dt_init_floor=0.002, dtype=torch.float64)
    second = Mamba2(200, headdim=1, A_init_range=(2, 3), conv_init=0.1)

    def spans(values, low, high):
        return (values.min().item(), values.max().item()) == pytest.approx((low, high), rel=0.1)

    assert spans(functional.softplus(first.dt_proj.bias), 0.002, 0.1)
    assert spans(first.dt_proj.weight, -2 / 13**0.5, 2 / 13**0.5)
    assert spans(functional.softplus(second.dt_bias), 0.001, 0.1)
    assert functional.softplus(second.dt_bias).median().item() == pytest.approx(0.01, rel=0.3)
    assert spans(second.A_log.exp(), 2, 3) and spans(second.conv1d.weight, -0.1, 0.1)
    assert_near(first.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(400, 3))
    assert first.A_log.dtype == first.D.dtype == torch.float32
    assert (Mamba(64, dt_init="constant").dt_proj.weight == 0.5).all()
    for layer, names in ((first, {"A_log", "D"}), (second, {"A_log", "D", "dt_bias"})):
        assert {k for k, p in layer.named_parameters() if hasattr(p, "_no_weight_decay")} == names
        assert (layer.D == 1).all()


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("first", {"bimamba_type": "v2"}, NotImplementedError, "bimamba_type.*Vim"),
        ("first", {"dstate": 4}, TypeError, "dstate"),
        ("first", {"dt_init": "zeros"}, NotImplementedError, "dt_init"),
        ("first", {"d_state": 1025}, ValueError, "d_state"),
        ("first", {"dt_min": 0}, ValueError, "dt_min"),
        ("first", {"expand": 0.01}, ValueError, "expand"),
        ("first", {"dt_scale": math.inf}, ValueError, "dt_scale"),
        ("first", {"dt_init_floor": math.nan}, ValueError, "dt_init_floor"),
        ("second", {"conv_init": "n/a"}, TypeError, "conv_init"),
        ("second", {"process_group": object()}, NotImplementedError, "tensor parallel"),
        ("second", {"headdim": 64}, ValueError, "headdim is 64.*24"),
        ("second", {"ngroups": 4}, ValueError, "ngroups is 4.*6"),
        ("second", {"d_ssm": 28}, ValueError, "d_ssm"),
        ("second", {"A_init_range": (0, 1)}, ValueError, "A_init_range"),
        ("second", {"dt_limit": (2, 1)}, ValueError, "dt_limit"),
    ],
)
def test_bad_options(name, changes, error, message):
    with pytest.raises(error, match=message):
        make(name, **changes)


@both_kinds
@torch.no_grad()
def test_a_bad_call_changes_no_state(name):
    layer, x, params = make(name), torch.randn(2, 1, 12), InferenceParams(9, 2)
    states = in_parts(layer, x, [1], params)[1]
    before = copy.deepcopy(states)
    for message, call in {
        r"expected \(batch, length, d_model\)": lambda: layer(x[0], inference_params=params),
        "d_model=12": lambda: layer(x[..., :5], inference_params=params),
        "conv_state has shape.*batch=1": lambda: layer(x[:1], inference_params=params),
        "ssm_state has shape": lambda: layer.step(x, states[0], states[1][..., :2]),
        "layer_idx is None": lambda: make(name, layer_idx=None)(x, inference_params=params),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    params.batch_size_offset = 1
    with pytest.raises(NotImplementedError, match="batch_size_offset"):
        layer(x, inference_params=params)
    assert all(map(torch.equal, states, before))
