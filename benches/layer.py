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

    for batch in (1, 4, 16):
        yield from steps(layer, x[0, :batch])


def steps(layer: VortexSSM, tokens: torch.Tensor) -> Iterator[Result]:
    one_step, first = products(layer, len(tokens)), layer.step(tokens)[1]
    weights = torch.cat([each.flatten() for each in layer.parameters()])

    def stepping() -> None:
        state = first
        for _ in range(STEPS):
            _, state = layer.step(tokens, state)

    calls: dict[str, Call] = {
        "step": stepping,
        "products": lambda: [one_step() for _ in range(STEPS)],
        "read": lambda: [weights.sum() for _ in range(STEPS)],
    }
    step, both, read = (seconds / STEPS for seconds in race(calls, 9).values())
    work, target = f"`VortexSSM.step`, batch {len(tokens)}", {"at_most": 1.25}
    yield times(f"{work} / its products", step, both, **target if len(tokens) == 1 else {})
    if len(tokens) == 1:
        yield times(f"{work} / one read of its weights", step, read)
