import pytest
import torch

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
