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


def test_the_autoencoders_learn_and_token_effects_remove_identity(tiny_model, monkeypatch):
    monkeypatch.setattr(sae, "LATENTS", 64)
    model, seen, unseen = sae.prepare(str(tiny_model), sae.python_reference(), 32)
    raw, default, tokens = sae.compare(model, seen, unseen, 1, 60)
    single = [(each.echoes.top_token_share > 0.5).sum() for each in (raw, default, tokens)]
    assert min(single[:2]) > single[2]
    assert tokens.unexplained < raw.unexplained < 0.5
    assert tokens.cross_entropy == pytest.approx(sae.cross_entropy(model, unseen), abs=0.01)
    assert raw.echoes.n_rows == unseen[:, 1:].numel()
