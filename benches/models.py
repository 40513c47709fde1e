"""What users do with a transformers model, and the same work's linear layers alone."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benches.harness import Call, Result, race, times

Layers = list[tuple[torch.nn.Module, torch.Tensor]]
# The most that a float32 model may take, as a multiple of the fastest products.
TARGETS = {"prefill": 1.3, "training": 1.4, "decoding": 1.4}


def tokens() -> torch.Tensor:
    return torch.randint(1, 50_000, (1, 1024), generator=torch.Generator().manual_seed(0))


@torch.inference_mode()
def prefill(model: Any, ids: torch.Tensor) -> None:
    model.eval()(ids, use_cache=True, logits_to_keep=1)


def loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model.train()(ids[:, :256], labels=ids[:, :256], use_cache=False).loss


def train(model: Any, ids: torch.Tensor) -> None:
    loss(model, ids).backward()
    model.zero_grad()


def generate(model: Any, ids: torch.Tensor) -> None:
    model.eval().generate(ids[:, :1], min_new_tokens=32, max_new_tokens=32, do_sample=False)


def linear_layers(model: Any, work: Call) -> Layers:
    """Each call of a linear layer in `work`, with an input of that shape."""
    calls: list[tuple[Any, torch.Size]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args[0].shape)))
        for layer in model.modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    work()
    for hook in hooks:
        hook.remove()
    dtype = calls[0][0].weight.dtype
    inputs = {shape: torch.randn(shape, dtype=dtype).requires_grad_() for _, shape in calls}
    return [(layer, inputs[shape]) for layer, shape in calls]


@torch.inference_mode()
def products(layers: Layers) -> None:
    for layer, x in layers:
        layer(x)


def numpy_products(layers: Layers) -> Call:
    """NumPy has no bfloat16."""
    pairs = [
        (x.detach().flatten(0, -2).numpy(), each.weight.detach().numpy().T) for each, x in layers
    ]

    def multiply() -> None:
        for x, weight in pairs:
            x @ weight

    return multiply


def floors(layers: Layers) -> dict[str, Call]:
    """The layers' forward products by torch and, in float32, by NumPy."""
    calls: dict[str, Call] = {"torch": partial(products, layers)}
    is_single = layers[0][1].dtype == torch.float32
    return calls | ({"NumPy": numpy_products(layers)} if is_single else {})


def train_products(layers: Layers) -> None:
    for layer, x in layers:
        y = layer(x)
        y.backward(y.detach())
        x.grad = None
    for layer, _ in layers:
        layer.zero_grad()


def against_products(
    name: str,
    model: Any,
    targets: dict[str, float],
    rounds: int = 7,
    against_torch: float | None = None,
) -> Iterator[Result]:
    """`targets` are against the fastest products, by kind of work."""
    ids, dtype = tokens(), str(model.dtype).removeprefix("torch.")
    # Without instructions for bfloat16, torch's products take a minute for one training step.
    is_slow = model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def rows(work: str, took: dict[str, float], count: int = 1) -> Iterator[Result]:
        floor = count * min(took["torch"], took.get("NumPy", math.inf))
        title = f"{name} {work} / fastest products, {dtype}"
        yield times(title, took["model"], floor, at_most=targets.get(work))
        by_torch = took.get("both passes", took["torch"])
        yield times(
            "the same / torch's linear layers", took["model"], by_torch, at_most=against_torch
        )

    def timed(work: Call, rounds: int, burst: float) -> dict[str, float]:
        return race({"model": work, **floors(linear_layers(model, work))}, rounds, burst)

    yield from rows("prefill", timed(partial(prefill, model, ids), 1 if is_slow else rounds, 0.01))
    with torch.no_grad():
        cache = model.eval()(ids[:, :8], use_cache=True).cache
        took = timed(partial(model, ids[:, :1], cache=cache, use_cache=True), 15, 0.3)
    yield from rows("decoding", took)
    layers = linear_layers(model, partial(loss, model, ids))
    calls = {"model": partial(train, model, ids), "both passes": partial(train_products, layers)}
    yield from rows("training", race(calls | floors(layers), 1 if is_slow else rounds, 0.01), 3)
