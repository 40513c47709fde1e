"""An accelerated model at the sizes of mamba2-130m, against its linear layers alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benches.harness import Call, Result, race, times
from benches.mamba import prefill, train
from vortex_rs.mamba import accelerate

CONFIG = transformers.Mamba2Config(
    vocab_size=50288,
    hidden_size=768,
    num_hidden_layers=24,
    num_heads=24,
    n_groups=1,
    tie_word_embeddings=True,
)
# The most for a prefill and for training.
TARGETS = {torch.float32: (1.25, 1.4), torch.bfloat16: (1.8, 2.4)}


def products(model: Any, work: Call) -> Call:
    """Every linear layer, forward only, on inputs of the shapes that it meets in `work`."""
    calls: list[tuple[torch.nn.Module, torch.Size]] = []
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args[0].shape)))
        for layer in layers
    ]
    work()
    for hook in hooks:
        hook.remove()
    inputs = {shape: torch.randn(shape, dtype=model.dtype) for _, shape in calls}

    @torch.inference_mode()
    def call() -> None:
        for layer, shape in calls:
            layer(inputs[shape])

    return call


def against_products(
    model: Any, work: Call, rounds: int, burst: float = 0.01
) -> tuple[float, float]:
    took = race({"model": work, "products": products(model, work)}, rounds, burst)
    return took["model"], took["products"]


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    model, ids = accelerate(transformers.Mamba2ForCausalLM(CONFIG)), torch.randint(50000, (1, 1024))
    with torch.no_grad():
        cache = model.eval()(ids[:, :8], use_cache=True).cache
        decode = partial(model, ids[:, :1], cache=cache, use_cache=True)
        took = against_products(model, decode, rounds=9, burst=0.3)
    yield times("Mamba-2, one decoded token / products, float32", *took, at_most=1.5)
    for dtype, (for_prefill, for_training) in TARGETS.items():
        model, name = model.to(dtype), str(dtype).removeprefix("torch.")
        took = against_products(model, partial(prefill, model, ids), rounds=7)
        yield times(f"Mamba-2, prefill of 1,024 / products, {name}", *took, at_most=for_prefill)
        whole, forward = against_products(model, partial(train, model, ids), rounds=3)
        work = f"Mamba-2, training on 256 / products, {name}"
        yield times(work, whole, 3 * forward, at_most=for_training)
