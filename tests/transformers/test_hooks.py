"""`accelerate` where transformers' hooks have changed, or have other kernels in them."""

import copy
import inspect

import kernels
import pytest
import torch
from transformers.models.mamba2 import modeling_mamba2

from tests.checks import assert_near
from tests.transformers.families import build
from vortex_rs._transformers import conv, hooks, mamba2
from vortex_rs.mamba import accelerate

IDS = torch.arange(1, 12)[None]


def outline(model):
    found = [
        hook for each in model.modules() for hook in getattr(each, "_kernel_funcs", {}).values()
    ]
    return [type(each) for each in (*model.modules(), *found)]


def without_hook(model, patch):
    del model.backbone.layers[1].mixer._kernel_funcs["mamba2_scan_forward"]


def with_swapped_parameters(model, patch):
    forward = type(modeling_mamba2.mamba2_scan_forward).forward
    parameters = list(inspect.signature(forward).parameters.values())
    parameters[3:5] = parameters[4], parameters[3]
    patch.setattr(forward, "__signature__", inspect.Signature(parameters))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_hook, r"Mamba2Mixer in transformers \d.* has no hook mamba2_scan_forward"),
        (with_swapped_parameters, r"other parameters \(module, hidden_states, C, B"),
    ],
)
def test_a_changed_hook_is_named_and_the_model_is_left(change, message, monkeypatch):
    model = build("mamba2")
    change(model, monkeypatch)
    before = outline(model)
    with pytest.raises(RuntimeError, match=f"the model is unchanged.*{message}"):
        accelerate(model)
    assert outline(model) == before


def test_a_norm_that_computes_something_else_is_left(monkeypatch):
    kind, stock = modeling_mamba2.Mamba2RMSNormGated, build("mamba2")
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, gate: forward(self, x) * gate.sigmoid())
    assert_near(accelerate(copy.deepcopy(stock))(IDS).logits, stock(IDS).logits, 1e-4)


def kernelize(model, name, change):
    """Puts in a kernel that is transformers' function with a change."""
    hook = type(model.backbone.layers[0].mixer._kernel_funcs[name]).__mro__[-3]

    class Theirs(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return change(hook.forward(None, *args, **kwargs))

        forward.__signature__ = inspect.signature(hook.forward)

    repository = type("Repository", (), {"load": lambda self: Theirs})()
    with kernels.use_kernel_mapping({name: {"cpu": repository}}, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


@pytest.mark.parametrize("accelerate_first", [False, True])
@pytest.mark.parametrize(
    "name", ["mamba2_scan_forward", "mamba_chunk_scan_combined", "causal_conv1d_fn"]
)
def test_off_the_cpu_a_mixer_keeps_the_kernels_that_it_has(name, accelerate_first, monkeypatch):
    monkeypatch.setattr(hooks, "_is_on_cpu", lambda tensor: False)
    steps = [lambda model: kernelize(model, name, lambda y: -y), accelerate]
    model, want = build("mamba2"), steps[0](build("mamba2"))(IDS, use_cache=False).logits
    assert not torch.allclose(model(IDS).logits, want, atol=0.01)
    for step in steps[::-1] if accelerate_first else steps:
        model = step(model)
    assert_near(copy.deepcopy(model)(IDS, use_cache=False).logits, want, 1e-4)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_where_mamba_ssm_can_run_transformers_own_functions_do(monkeypatch, compiled):
    torch.compiler.reset()
    stock = build("mamba2", num_hidden_layers=1).train()
    model = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(hooks, "_has_kernels", lambda *arguments: True)
    monkeypatch.delattr(mamba2, "ssd_scan")
    monkeypatch.delattr(conv, "continue_conv")
    model = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert_near(model(IDS, use_cache=False).logits, stock(IDS, use_cache=False).logits, 1e-4)


@pytest.mark.slow
def test_off_the_cpu_and_without_other_kernels_ours_compile(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(hooks, "_is_on_cpu", lambda tensor: False)
    stock = build("mamba2", num_hidden_layers=1).train()
    model = torch.compile(accelerate(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    got = model(IDS, use_cache=False, seq_idx=(IDS > 4).int()).logits
    assert_near(got[:, 4:], stock(IDS[:, 4:], use_cache=False).logits, 1e-4)


@pytest.mark.parametrize("case", ["padding", "packed", "limit", "hook"])
@torch.no_grad()
def test_what_other_libraries_kernels_would_drop_takes_ours(monkeypatch, case):
    model = accelerate(
        build("mamba2", time_step_limit=(0.0, 0.1 if case == "limit" else torch.inf))
    )
    options = {
        "padding": {"attention_mask": IDS % 4 > 0},
        "packed": {"position_ids": IDS % 4},
    }.get(case, {})
    if case == "hook":
        model.backbone.layers[0].mixer.conv1d.register_forward_hook(lambda _, __, y: -y)

    def last_logits():
        return model(IDS[:, :1], cache=model(IDS, use_cache=True, **options).cache).logits

    want = last_logits()
    monkeypatch.setattr(hooks, "_has_kernels", lambda *arguments: True)
    assert_near(last_logits(), want, 1e-4)
