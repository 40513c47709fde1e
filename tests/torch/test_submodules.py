"""Adapters, pruning and hooks on the submodules that the kernels would otherwise replace."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn.utils import prune

from tests.checks import assert_near
from tests.transformers.families import FAMILIES, STATE_SPACE, build
from vortex_rs.mamba import (
    InferenceParams,
    Mamba,
    Mamba2,
    MambaConfig,
    MambaLMHeadModel,
    accelerate,
)
from vortex_rs.torch import VortexSSM

LAYERS = {
    "VortexSSM": lambda: VortexSSM(16, 5),
    "Mamba": lambda: Mamba(16, 5, layer_idx=0),
    "Mamba2": lambda: Mamba2(16, 5, headdim=8, layer_idx=0),
}
X = torch.randn(2, 11, 16, generator=torch.Generator().manual_seed(0))
# With `X`, one row has documents and the other has padding.
INDEX = torch.tensor([[0, 0, 0, 0, 1, 2, 2, 2, 2, 2, 2], [-1, 0, 0, -1, -1, 0, 0, 0, 1, 1, -1]])


def conv_of(name):
    return "conv" if name.startswith("lfm") else "conv1d"


def make(name):
    """A layer, and its model's config if it is one of transformers' mixers."""
    torch.manual_seed(0)
    if name in FAMILIES:
        model = accelerate(build(name))
        has_conv = (
            m for m in model.modules() if isinstance(getattr(m, conv_of(name), 0), nn.Conv1d)
        )
        return next(has_conv), model.config
    layer = LAYERS[name]()
    for parameter in layer.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    return layer, None


def every_way(layer, config):
    """The outputs of a whole pass, of a packed and padded one, and of a prefill and decoding."""
    found, parts = [layer(X)], X.split([2, 5, 1, 1, 2], 1)
    if isinstance(layer, VortexSSM):
        found.append(layer(X, mask=INDEX >= 0, reset=INDEX.diff(prepend=INDEX[:, :1]) > 0))
    elif not isinstance(layer, Mamba):
        found.append(layer(X, seq_idx=INDEX))
    state, params = config and transformers.DynamicCache(config=config), InferenceParams(99, 2)
    with torch.no_grad():
        for part in parts:
            if config:
                y = layer(part, cache=state)
            elif not isinstance(layer, VortexSSM):
                y, params.seqlen_offset = layer(part, inference_params=params), 1
            elif part.shape[1] > 1:
                y, state = layer(part, state, return_state=True)
            else:
                y, state = layer.step(part[:, 0], state)
            found.append(y.view(2, -1, 16))
    return torch.cat(found, 1)


def lora(layer, merged, target):
    """It is kept diagonal, so that a change of the weight can stand for it."""
    base = getattr(layer, target)
    rank = len(base.weight)
    # peft refuses `conv1d` if it can see that the model is one of five families.
    holder = nn.Sequential(layer)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=[target]), holder)
    down, up = (getattr(getattr(layer, target), f"lora_{x}").default.weight for x in "AB")
    diagonal = torch.eye(rank).view(rank, rank, *[1] * (base.weight.ndim - 2))
    change = torch.randn_like(base.weight) / 2
    if target != "dt_proj":
        down.data, up.data = diagonal * change, torch.ones_like(up)
    else:
        down.data, up.data = change, diagonal
    getattr(merged, target).weight.data += change
    return lambda: down.grad if target == "dt_proj" else (down.grad * diagonal).sum(1, True), 1


def pruning(layer, merged, target):
    module = prune.random_unstructured(getattr(layer, target), "weight", 0.5)
    # As after an optimizer's step, `weight` is now out of date until the module is called.
    module.weight_orig.data *= 2
    getattr(merged, target).weight.data *= 2 * module.weight_mask
    return lambda: module.weight_orig.grad, module.weight_mask


def hook(layer, merged, target):
    module = getattr(layer, target)
    module.register_forward_hook(lambda _, __, y: -2 * y)
    for parameter in getattr(merged, target).parameters():
        parameter.data *= -2
    return lambda: module.weight.grad, -2


def marks_for(name):
    """Two of transformers' families, one of each generation, are enough for `make quick`."""
    return () if name in (*LAYERS, "mamba", "mamba2") else pytest.mark.slow


TARGETS = [(name, conv_of(name)) for name in (*LAYERS, *FAMILIES)]
TARGETS += [(name, "dt_proj") for name in ("VortexSSM", "Mamba", "mamba", "falcon", "jamba")]


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize("change", [lora, pruning, hook])
@pytest.mark.parametrize(
    ("name", "target"), [pytest.param(*pair, marks=marks_for(pair[0])) for pair in TARGETS]
)
def test_a_change_gives_the_results_and_gradient_of_the_changed_weight(name, target, change):
    layer, config = make(name)
    merged, before = copy.deepcopy(layer), every_way(layer, config)
    gradient, factor = change(layer, merged, target)
    got, want = every_way(layer, config), every_way(merged, config)
    assert not torch.allclose(want, before, atol=0.01)
    assert_near(got, want, 1e-4)
    (got.sin().sum() + want.sin().sum()).backward()
    want = factor * getattr(merged, target).weight.grad
    assert_near(gradient(), want, 1e-4)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=marks_for(name)) for name in ("Mamba", "Mamba2", *STATE_SPACE)],
)
def test_the_activation_may_be_hooked_or_replaced(name):
    (hooked, config), (replaced, _), (scaled, _) = make(name), make(name), make(name)
    # silu(2x), in three ways.
    hooked.act.register_forward_pre_hook(lambda _, x: 2 * x[0])
    replaced.act = type("Doubled", (nn.Module,), {"forward": lambda _, x: nn.SiLU()(2 * x)})()
    for parameter in scaled.conv1d.parameters():
        parameter.data *= 2
    for layer in (hooked, replaced):
        assert_near(every_way(layer, config), every_way(scaled, config), 1e-4)


@pytest.mark.parametrize("name", ["VortexSSM", "Mamba2", "mamba", "mamba2"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_see_the_whole_sequence_and_its_gradient(name):
    layer, seen = make(name)[0], []
    with layer.conv1d.register_forward_hook(lambda _, x, y: seen.extend([x[0], y])):
        layer(X)
    assert_near(seen[1], layer.conv1d(seen[0]))
    layer.conv1d.register_full_backward_hook(lambda _, __, gradients: seen.extend(gradients))
    layer(X).sum().backward()
    assert [each.shape[2] for each in seen] == [11, 14, 14]


def test_a_replaced_convolution_is_used_or_refused():
    layer = make("VortexSSM")[0]
    layer.conv1d = nn.Conv1d(32, 32, 4, padding=3, groups=32)
    got = every_way(layer, None)
    with layer.conv1d.register_forward_hook(lambda *_: None):
        assert_near(got, every_way(layer, None))
    layer.conv1d.dilation = (2,)
    with pytest.raises(ValueError, match=r"dilation=\(2,\)"):
        layer(X)


@pytest.mark.slow
def test_a_hooked_layer_compiles_whole():
    torch.compiler.reset()
    layer, flags = make("VortexSSM")[0], {"mask": INDEX >= 0, "reset": INDEX == 1}
    layer.conv1d.register_forward_hook(lambda _, __, y: 2 * y)
    assert_near(
        torch.compile(layer, fullgraph=True, backend="eager")(X, **flags), layer(X, **flags)
    )


@pytest.mark.parametrize(("rms_norm", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_a_fused_norm_runs_its_hooks(rms_norm, dtype):
    torch.manual_seed(0)
    model = MambaLMHeadModel(MambaConfig(8, 8, 2, 20, rms_norm=rms_norm), dtype=dtype)
    scaled, ids = copy.deepcopy(model), torch.randint(20, (2, 5))
    for name, module in model.named_modules():
        if "norm" in name:
            module.register_forward_hook(lambda _, __, y: 2 * y)
            scaled.get_submodule(name).weight.data *= 2
    got, want = (each(ids).logits for each in (model, scaled))
    assert got.dtype == dtype
    assert_near(got, want)


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_step_reads_a_pruned_parameter_of_the_layer_as_it_is_now(name):
    layer, _ = make(name)
    prune.l1_unstructured(layer, "D", 0.5)
    layer.D_orig += 100
    if name == "VortexSSM":
        stepped = layer.step(X[:, 0])[0][:, None]
    else:
        stepped = layer.step(X[:, :1], *layer.allocate_inference_cache(2, 1))[0]
    assert_near(stepped, layer(X[:, :1]))
