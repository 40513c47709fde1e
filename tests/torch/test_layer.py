"""The `VortexSSM` layer: its results, states, checkpoints and pickles."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune

from tests.checks import assert_near
from vortex_rs.testing import ParityReport
from vortex_rs.torch import SSMState, VortexSSM

FIXTURES = Path(__file__).parents[1] / "fixtures"


def sequences(backend, *shape):
    return backend.put(torch.randn(shape, generator=torch.Generator().manual_seed(2)))


def gradients(layer, y, *inputs):
    return torch.autograd.grad(y.sin().sum(), [*inputs, *layer.parameters()])


def test_a_known_checkpoint_is_reproduced(variant):
    with np.load(FIXTURES / "layer.npz") as file:
        data = {name: variant.put(torch.from_numpy(array)) for name, array in file.items()}
    layer = variant.layer(*data["config"].tolist(), stable=None)
    layer.load_state_dict(
        {k[6:]: v for k, v in data.items() if k.startswith("param.")}, strict=True
    )
    x, state = (data[name].float().requires_grad_() for name in ("x", "state"))
    y, final = layer(x, state, True)
    (y * data["dy"]).sum().backward()
    assert_near(y, data["y"])
    assert_near(final.scan, data["final_state"])
    for name, tensor in [("x", x), ("state", state), *layer.named_parameters()]:
        assert_near(tensor.grad, data[f"grad.{name}"])


def test_any_split_agrees_with_the_whole(backend):
    @backend.examples(8)
    @given(
        cuts=st.lists(st.integers(0, 70), max_size=4),
        d_conv=st.integers(1, 5),
        stable=st.booleans(),
    )
    def check(cuts, d_conv, stable):
        layer = backend.layer(6, 3, d_conv, stable=stable)
        x = sequences(backend, 2, 70, 6).requires_grad_()
        whole, last = layer(x, return_state=True)
        state, parts = None, []
        for part in x.tensor_split(sorted(cuts), 1):
            y, state = layer(part, state, True)
            parts.append(y)
        got = [torch.cat(parts, 1), *state, *gradients(layer, torch.cat(parts, 1), x)]
        for pair in zip(got, [whole, *last, *gradients(layer, whole, x)], strict=True):
            assert_near(*pair)

    check()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_steps_agree_and_leave_their_state_alone(variant, mode):
    layer, x = variant.layer(19, 5), sequences(variant, 2, 9, 19)
    whole, state = layer(x), torch.zeros(2, 38, 5, device=variant.device)
    with mode():
        for t in range(9):
            given, before = state, state.clone()
            y, state = layer.step(x[:, t], given)
            assert_near(y, whole[:, t])
            assert all(map(torch.equal, given, before))
    assert state.shape == state.detach().to("cpu").shape == (2, 38, 5)
    assert state.conv.shape == (2, 38, 3)


def test_padded_and_packed_give_what_each_gives_alone(backend):
    layer, x = backend.layer(6, 3), sequences(backend, 1, 80, 6).requires_grad_()
    mask, reset = (
        backend.put(torch.ones(1, 80, dtype=bool)),
        backend.put(torch.zeros(1, 80, dtype=bool)),
    )
    mask[0, [0, 1, 10, 12, 63, 64, 78, 79]], reset[0, [30, 32, 64]] = False, True
    y, state = layer(torch.where(mask[..., None], x, torch.nan), None, True, mask=mask, reset=reset)
    real = mask[0].nonzero()[:, 0]
    documents = real[real < 30], real[(real >= 30) & (real < 32)], real[real >= 32]
    alone = [layer(x[:, steps], return_state=True) for steps in documents]
    want = torch.cat([each for each, _ in alone], 1)
    assert not y[~mask].any()
    got = [y[:, real], *state, *gradients(layer, y, x)]
    for pair in zip(got, [want, *alone[-1][1], *gradients(layer, want, x)], strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("d_state", [16, 32])
@pytest.mark.slow
def test_production_size(kernel, d_state):
    layer, x = kernel.layer(4096, d_state), sequences(kernel, 1, 3, 4096)
    with torch.no_grad():
        y, layer.backend = layer(x), "reference"
        assert_near(y, layer(x))


def test_copies_pickles_and_dtypes(backend):
    layer, x = backend.layer(6, 3), sequences(backend, 1, 9, 6)
    y, state = layer(x, return_state=True)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), y)
    file = io.BytesIO()
    torch.save(state.detach(), file)
    assert isinstance(torch.load(io.BytesIO(file.getvalue()), weights_only=True), SSMState)
    narrow, state = layer.to(torch.bfloat16)(x.bfloat16(), return_state=True)
    assert [t.dtype for t in (narrow, *state)] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert_near(narrow, y, 0.1)


def test_pickles_name_only_public_classes():
    layer = VortexSSM(4)
    state = layer(torch.ones(1, 2, 4), return_state=True)[1].detach()
    pickled = pickle.dumps([layer, state, ParityReport({}, {}, {})], protocol=2)
    names = {name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert {name for name in names if "vortex_rs" in name} == {
        "vortex_rs.torch VortexSSM",
        "vortex_rs.torch SSMState",
        "vortex_rs.testing ParityReport",
    }


def test_hooks_on_the_projections_take_effect(backend):
    layer, x = backend.layer(6, 3), sequences(backend, 1, 4, 6)
    with torch.no_grad():
        plain = layer(x), layer.step(x[:, 0])[0]
        for module in (layer.in_proj, layer.x_proj, layer.dt_proj, layer.out_proj):
            with module.register_forward_hook(lambda module, inputs, output: output + 1):
                assert not torch.allclose(layer(x), plain[0])
                state = layer.step(x[:, 0])[1]
                assert_near(layer.step(x[:, 1], state)[0], layer(x)[:, 1])


def test_initial_values():
    torch.manual_seed(0)
    layer = VortexSSM(256, stable=False)
    assert (layer.d_inner, layer.dt_rank) == (512, 16)
    expected = {"A_log": (-4, 0.5), "D": (0, 0.1), "dt_proj.bias": (0, 0.25 / 3**0.5)}
    for name, parameter in layer.state_dict().items():
        mean, sd = expected.get(name, (0, 0.02))
        assert parameter.mean().item() == pytest.approx(mean, abs=sd / 5)
        assert parameter.std().item() == pytest.approx(sd, rel=0.1)


def test_the_default_layer_remembers_and_cannot_train_into_overflow():
    torch.manual_seed(0)
    layer, x = VortexSSM(8), torch.zeros(1, 500, 8)
    assert layer(x, torch.ones(1, 16, 16), True)[1].scan.max() > 0.5
    # Rewarding a large state pushes A upwards, which takes `stable=False` past 0.
    for each, is_finite in ((layer, True), (VortexSSM(8, stable=False), False)):
        optimizer = torch.optim.Adam([next(each.parameters())], lr=1.0)
        for _ in range(12):
            optimizer.zero_grad()
            each(x[:, :2], torch.ones(1, 16, 16), True)[1].scan.sum().neg().backward()
            optimizer.step()
        assert each(torch.randn(1, 4096, 8)).isfinite().all() == is_finite


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_the_default_layer_takes_the_mode_of_its_checkpoint(assign, strict):
    def stack(*modes):
        return torch.nn.Sequential(*(VortexSSM(6, stable=mode) for mode in modes))

    torch.manual_seed(0)
    model, x = copy.deepcopy(stack(None, None)), torch.randn(2, 9, 6)
    before = list(model.parameters())
    for modes in ([False, True], [True, False]):
        saved = stack(*modes)
        assert model.load_state_dict(saved.state_dict(), strict, assign) == ([], [])
        assert [layer.stable for layer in model] == modes
        assert list(model.state_dict()) == list(saved.state_dict())
        assert torch.equal(model(x), saved(x))
        assert assign or list(map(id, model.parameters())) == list(map(id, before))


def test_training_resumes_with_an_optimizer_made_before_the_load():
    def train(layer, optimizer):
        optimizer.zero_grad()
        layer(x).sub(x).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    old, new, x = VortexSSM(6, stable=False), VortexSSM(6), torch.randn(2, 9, 6)
    optimizers = [torch.optim.Adam(layer.parameters(), lr=0.1) for layer in (old, new)]
    train(old, optimizers[0])
    new.load_state_dict(old.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    before = new.A_log.clone()
    for pair in zip((old, new), optimizers, strict=True):
        train(*pair)
    assert not torch.equal(new.A_log, before)
    assert all(map(torch.equal, old.parameters(), new.parameters()))


def test_a_checkpoint_that_cannot_set_the_mode_is_refused():
    weights = {mode: VortexSSM(6, stable=mode).state_dict() for mode in (False, True)}
    released = torch.load(FIXTURES / "released/983bbde/layer-and-state.pt", weights_only=False)[0]
    for layer in (VortexSSM(6, stable=True), VortexSSM(6, stable=False), released):
        with pytest.raises(RuntimeError, match=r"Missing key.*(A_log|log_neg_A)"):
            layer.load_state_dict(weights[not layer.stable])
    layer = VortexSSM(6, d_state=3)
    with pytest.raises(ValueError, match="checkpoint's A_log has shape"):
        layer.load_state_dict(weights[False], strict=False)
    assert layer.stable
    with pytest.raises(RuntimeError, match=r"pruned.*stable=False"):
        prune.identity(VortexSSM(6), "log_neg_A").load_state_dict(weights[False], strict=False)


def test_bad_arguments():
    layer, x = VortexSSM(6), torch.ones(2, 5, 6)
    for call, message in [
        (lambda: VortexSSM(0), "d_model is 0"),
        (lambda: VortexSSM(6, 2000), "d_state is 2000"),
        (lambda: VortexSSM(6, backend="cuda"), "backend is 'cuda'"),
        (lambda: layer(x[0]), "x has shape"),
        (lambda: layer(x[..., :5]), "d_model=6"),
        (lambda: layer.step(x), "x_t has shape"),
        (lambda: layer(x, torch.ones(1, 12, 16)), "state has shape"),
        (lambda: layer(x, SSMState(torch.ones(2, 12, 16), x)), "state.conv has shape"),
        (lambda: layer(x, "state"), "state is a str"),
        (lambda: layer(x, mask=torch.ones(2, 4, dtype=bool)), "mask has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
