"""An accelerated model at the sizes of mamba2-130m, against its linear layers alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benches.harness import Call, Result, race, times
from benches.mamba import loss, prefill, train
from vortex_rs.mamba import accelerate

CONFIG = transformers.Mamba2Config(
    vocab_size=50288,
    hidden_size=768,
    num_hidden_layers=24,
    num_heads=24,
    n_groups=1,
    tie_word_embeddings=True,
)
# The most for a prefill and for training, and the rounds. Without instructions for bfloat16,
# torch's products take a minute for one training step.
TARGETS = {torch.float32: (1.25, 1.4, 7), torch.bfloat16: (1.8, 2.4, 1)}
Layers = list[tuple[torch.nn.Module, torch.Tensor]]


def linear_layers(model: Any, work: Call) -> Layers:
    """Each call of a linear layer in `work`, with an input of that shape."""
    calls: list[tuple[torch.nn.Module, torch.Size]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args[0].shape)))
        for layer in model.modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    work()
    for hook in hooks:
        hook.remove()
    inputs = {shape: torch.randn(shape, dtype=model.dtype).requires_grad_() for _, shape in calls}
    return [(layer, inputs[shape]) for layer, shape in calls]


@torch.inference_mode()
def products(layers: Layers) -> None:
    for layer, x in layers:
        layer(x)


def train_products(layers: Layers) -> None:
    for layer, x in layers:
        y = layer(x)
        y.backward(y.detach())
        x.grad = None
    for layer, _ in layers:
        layer.zero_grad()


def against_products(model: Any, work: Call, rounds: int, burst: float) -> tuple[float, float]:
    calls = {"model": work, "products": partial(products, linear_layers(model, work))}
    took = race(calls, rounds, burst)
    return took["model"], took["products"]


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    model, ids = accelerate(transformers.Mamba2ForCausalLM(CONFIG)), torch.randint(50000, (1, 1024))
    with torch.no_grad():
        cache = model.eval()(ids[:, :8], use_cache=True).cache
        decode = partial(model, ids[:, :1], cache=cache, use_cache=True)
        took = against_products(model, decode, rounds=15, burst=0.3)
    yield times("Mamba-2, one decoded token / products, float32", *took, at_most=1.5)
    for dtype, (for_prefill, for_training, rounds) in TARGETS.items():
        model, name = model.to(dtype), str(dtype).removeprefix("torch.")
        took = against_products(model, partial(prefill, model, ids), max(rounds, 3), burst=0.01)
        yield times(f"Mamba-2, prefill of 1,024 / products, {name}", *took, at_most=for_prefill)
        layers = linear_layers(model, partial(loss, model, ids))
        calls: dict[str, Call] = {
            "model": partial(train, model, ids),
            "forward": partial(products, layers),
            "both": partial(train_products, layers),
        }
        whole, forward, both = race(calls, rounds, burst=0.01).values()
        work = f"Mamba-2, training on 256 / products, {name}"
        yield times(work, whole, 3 * forward, at_most=for_training)
        yield times(f"the same / training the linear layers alone, {name}", whole, both)
