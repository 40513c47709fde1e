"""The causal convolution, against torch's own on each document's real steps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.checks import assert_near
from vortex_rs.torch._ops import CONV, ConvInputs


def by_document(x, weight, bias, state, reset, mask, silu):
    y, states = torch.zeros_like(x), []
    for b, history in enumerate(state):
        real = mask[b].nonzero()[:, 0]
        for steps in real.tensor_split(reset[b, real].nonzero()[:, 0]):
            if len(steps):
                history = torch.cat([history * ~reset[b, steps[0]], x[b, steps].T], 1)
                out = functional.conv1d(history, weight[:, None], bias, groups=len(bias)).T
                y[b, steps] = functional.silu(out) if silu else out
                history = history[:, len(steps) :]
        states.append(history)
    return y, torch.stack(states)


@pytest.mark.slow
def test_results_and_gradients(variant):
    @variant.examples(25)
    @given(
        length=st.integers(1, 200),
        dim=st.integers(1, 40),
        width=st.sampled_from([1, 2, 3, 4, 4, 7]),
        real=st.sampled_from([1.0, 0.7, 0.02]),
        resets=st.sampled_from([0.0, 0.03, 0.5]),
        silu=st.booleans(),
    )
    def check(length, dim, width, real, resets, silu):
        torch.manual_seed(length)
        shapes = [(2, length, dim), (dim, width), (dim,), (2, dim, width - 1)]
        floats = [torch.randn(shape) for shape in shapes]
        reset, mask = torch.rand(2, length) < resets, torch.rand(2, length) < real
        mask[:, length // 2] = True
        floats[0][~mask] = torch.nan
        weights = torch.randn(shapes[0]), torch.randn(shapes[3])

        def run(function, inputs):
            results = function(*(tensor.requires_grad_() for tensor in inputs))
            loss = sum((r * w.to(r)).sum() for r, w in zip(results, weights, strict=True))
            return [*results, *torch.autograd.grad(loss, inputs, materialize_grads=True)]

        want = run(lambda *x: by_document(*x, reset, mask, silu), [x.double() for x in floats])
        flags = variant.put(reset) if resets else None, variant.put(mask) if real < 1 else None
        got = run(
            lambda *x: CONV(ConvInputs(*x, *flags, silu), variant.name),
            [variant.put(x) for x in floats],
        )
        for pair in zip(got, want, strict=True):
            assert_near(*pair)

    check()
