"""What users do with a transformers model, and the same work's linear layers alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benches.harness import Call, Result, race, times

Layers = list[tuple[torch.nn.Module, torch.Tensor]]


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


def against_products(
    name: str, model: Any, targets: dict[str, float], rounds: int = 7
) -> Iterator[Result]:
    ids, dtype = tokens(), str(model.dtype).removeprefix("torch.")
    # Without instructions for bfloat16, torch's products take a minute for one training step.
    is_slow = model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def target(work: str) -> dict[str, float]:
        return {"at_most": targets[work]} if work in targets else {}

    def row(work: str, top: float, bottom: float) -> Result:
        return times(f"{name} {work} / products, {dtype}", top, bottom, **target(work))

    def timed(work: Call, rounds: int, burst: float) -> list[float]:
        calls = {"model": work, "products": partial(products, linear_layers(model, work))}
        return list(race(calls, rounds, burst).values())

    yield row("prefill", *timed(partial(prefill, model, ids), 3 if is_slow else rounds, 0.01))
    with torch.no_grad():
        cache = model.eval()(ids[:, :8], use_cache=True).cache
        took = timed(partial(model, ids[:, :1], cache=cache, use_cache=True), 15, 0.3)
    yield row("decoding", *took)
    layers = linear_layers(model, partial(loss, model, ids))
    calls: dict[str, Call] = {
        "model": partial(train, model, ids),
        "forward": partial(products, layers),
        "both": partial(train_products, layers),
    }
    whole, forward, both = race(calls, 1 if is_slow else rounds, burst=0.01).values()
    yield row("training", whole, 3 * forward)
    work = "the same / training the linear layers alone"
    yield times(work, whole, both, **target("training the layers"))
