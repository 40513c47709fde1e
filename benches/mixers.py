"""Each kind of recurrent layer at a width of 768, against the fastest products for its weights.

There are enough copies of the layer that their weights do not stay in the cache, as in a model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benches import models
from benches.harness import Result, race, times
from vortex_rs import accelerate
from vortex_rs.mamba import Mamba, Mamba2
from vortex_rs.torch import VortexSSM

WIDTH, COPIES = 768, 12
# Takes the layers and one token, and gives the call that decodes it in each layer.
Decoder = Callable[[Any, torch.Tensor], Callable[[], object]]


def with_own_state(layers: Any, token: torch.Tensor) -> Callable[[], object]:
    states = [layer.step(token[0])[1] for layer in layers]
    return lambda: [layer.step(token[0], each) for layer, each in zip(layers, states, strict=True)]


def with_buffers(layers: Any, token: torch.Tensor) -> Callable[[], object]:
    states = [layer.allocate_inference_cache(1, 0) for layer in layers]
    return lambda: [layer.step(token, *each) for layer, each in zip(layers, states, strict=True)]


def with_cache(layers: Any, token: torch.Tensor) -> Callable[[], object]:
    cache = transformers.DynamicCache(config=DELTA_NET)
    return lambda: [layer(token, cache=cache) for layer in layers]


DELTA_NET = transformers.Qwen3_5TextConfig(
    vocab_size=8,
    hidden_size=WIDTH,
    intermediate_size=8,
    num_hidden_layers=COPIES,
    layer_types=["linear_attention"] * COPIES,
    linear_num_key_heads=12,
    linear_num_value_heads=12,
)


def compare(name: str, mixers: list[torch.nn.Module], decoder: Decoder) -> Iterator[Result]:
    layers, x = torch.nn.ModuleList(mixers), torch.randn(1, 1024, WIDTH)

    def train() -> None:
        for layer in layers:
            y = layer(x[:, :256].requires_grad_())
            y.backward(y.detach())
        layers.zero_grad()

    def row(work: str, call: Callable[[], object], burst: float, count: int = 1) -> Result:
        call()
        took = race({"ours": call, **models.floors(models.linear_layers(layers, call))}, 7, burst)
        floor = count * min(took["torch"], took["NumPy"])
        title = f"{name} {work} / fastest products"
        return times(title, took["ours"], floor, at_most=models.TARGETS[work])

    with torch.no_grad():
        prefill = row("prefill", partial(_forward, layers, x), 0.01)
        decoding = row("decoding", decoder(layers, x[:, :1]), 0.3)
    yield from (prefill, decoding, row("training", train, 0.01, 3))


def _forward(layers: Any, x: torch.Tensor) -> None:
    for layer in layers:
        layer(x)


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    for kind, decoder in (
        (VortexSSM, with_own_state),
        (Mamba, with_buffers),
        (Mamba2, with_buffers),
    ):
        yield from compare(f"`{kind.__name__}`", [kind(WIDTH) for _ in range(COPIES)], decoder)
    model = accelerate(transformers.Qwen3_5TextModel(DELTA_NET))
    yield from compare("Gated DeltaNet", [layer.linear_attn for layer in model.layers], with_cache)
