"""`VortexSSM` against its own four matrix products."""

from collections.abc import Iterator

import torch
from torch.nn.functional import linear

from benches.harness import Call, Result, race, times
from vortex_rs.torch import VortexSSM

WIDTH, LENGTH, STEPS = 768, 2048, 50


def products(layer: torch.nn.Module, *shape: int) -> Call:
    modules = [each for each in layer.children() if isinstance(each, torch.nn.Linear)]
    arguments = [(torch.randn(*shape, m.in_features), m.weight, m.bias) for m in modules]
    return lambda: [linear(*each) for each in arguments]


@torch.inference_mode()
def run() -> Iterator[Result]:
    layer, x = VortexSSM(WIDTH), torch.randn(1, LENGTH, WIDTH)
    took = race({"layer": lambda: layer(x), "products": products(layer, 1, LENGTH)}, 9, 0.4)
    yield times("`VortexSSM` forward / its products", took["layer"], took["products"], at_most=1.35)

    token, one_step = x[:, 0], products(layer, 1)

    def steps() -> None:
        state = None
        for _ in range(STEPS):
            _, state = layer.step(token, state)

    took = race({"step": steps, "products": lambda: [one_step() for _ in range(STEPS)]}, 9)
    step, floor = took["step"] / STEPS, took["products"] / STEPS
    yield times("`VortexSSM.step` / its products", step, floor, at_most=1.2)
