"""`accelerate` where transformers' hooks have changed, or have other kernels in them."""

import copy
import inspect

import kernels
import pytest
import torch
from transformers.models.mamba2 import modeling_mamba2

from tests.scan.checks import assert_near
from tests.scan.families import build
from vortex_rs.mamba import _hooks, accelerate

IDS = torch.arange(1, 12)[None]


def outline(model):
    return [type(each) for each in model.modules()], list(
        kernels.get_kernelized_layers(model).funcs
    )


def without_hook(model, patch):
    del model.backbone.layers[1].mixer._kernel_funcs["mamba2_scan_forward"]


def with_swapped_parameters(model, patch):
    forward = type(modeling_mamba2.mamba2_scan_forward).forward
    parameters = list(inspect.signature(forward).parameters.values())
    parameters[3:5] = parameters[4], parameters[3]
    patch.setattr(forward, "__signature__", inspect.Signature(parameters))


def switched_off(model, patch):
    patch.setattr("kernels._internals.layer.layer._DISABLE_KERNEL_MAPPING", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_hook, r"Mamba2Mixer in transformers \d.* has no hook mamba2_scan_forward"),
        (with_swapped_parameters, r"other parameters \(module, hidden_states, C, B"),
        (switched_off, "DISABLE_KERNEL_MAPPING"),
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


class Theirs(torch.nn.Module):
    def forward(self, module, hidden_states, B, C, dt, cache, **kwargs):
        return hidden_states


class TheirRepository:
    def load(self):
        return Theirs


def test_a_mixer_keeps_the_kernels_that_it_has():
    model = build("mamba2")
    with kernels.use_kernel_mapping({"mamba2_scan_forward": {"cpu": TheirRepository()}}):
        kernels.kernelize(model.backbone.layers[0], mode=kernels.Mode.INFERENCE, device="cpu")
    want = model(IDS).logits
    assert_near(accelerate(model)(IDS).logits, want, 1e-4)
    hooked = [layer.split(".")[2] for layer, _ in outline(model)[1]]
    assert sorted(hooked) == ["0", "1", "1", "1"]


@pytest.mark.parametrize("compiled", [False, True])
def test_where_mamba_ssm_can_run_transformers_own_functions_do(monkeypatch, compiled):
    torch.compiler.reset()
    stock = build("mamba2", num_hidden_layers=1).train()
    model = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(_hooks, "_has_kernels", lambda tensor, package: True)
    for name in ("ssd_scan", "convolve"):
        monkeypatch.delattr(_hooks, name)
    model = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert_near(model(IDS, use_cache=False).logits, stock(IDS, use_cache=False).logits, 1e-4)
