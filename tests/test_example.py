import pytest
import torch

from examples import sae
from examples.char_model import CharModel, generate, train


def test_the_loss_falls_as_it_does_on_the_reference():
    curves = []
    for backend in ("reference", "rust"):
        torch.manual_seed(0)
        model = CharModel(backend)
        curves.append(list(train(model, 8)))
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert curves[1][-1] < curves[1][0] - 1
    text = generate(model, "The ", 20)
    assert text.startswith("The ")
    assert len(text) > 10


def test_the_autoencoders_learn_and_token_effects_leave_less_frequency(tiny_model, monkeypatch):
    monkeypatch.setattr(sae, "LATENTS", 64)
    model, seen, unseen = sae.prepare(str(tiny_model), sae.python_reference(), 32)
    raw, default, tokens = sae.compare(model, seen, unseen, 1, 60)
    assert raw.frequency_left > default.frequency_left > 10 * tokens.frequency_left
    assert tokens.unexplained < raw.unexplained < 0.5
    assert tokens.cross_entropy == pytest.approx(sae.cross_entropy(model, unseen), abs=0.01)


def test_an_echo_is_a_latent_that_follows_the_bins():
    positions = torch.arange(4000) % 40
    noise = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    latents = torch.stack(
        [noise, noise + 2 * (positions < 10), noise + positions / 99, 0 * noise], 1
    )
    assert sae.count_echoes(latents, positions, 8) == 1
