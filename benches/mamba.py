"""`accelerate` against unmodified transformers, at the sizes of mamba-130m."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benches.harness import Result, kept_for_backward, race, sizes, times
from vortex_rs.mamba import accelerate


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


def run() -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    stock = transformers.MambaForCausalLM(transformers.MambaConfig(num_hidden_layers=24))
    models = {"stock": stock, "ours": accelerate(copy.deepcopy(stock))}
    ids = torch.randint(1, stock.config.vocab_size, (1, 1024))
    works: list[tuple[str, Callable[..., None], float, int]] = [
        ("prefill of 1,024 tokens", prefill, 5, 3),
        ("training step on 256 tokens", train, 5, 1),
        ("generating 32 tokens", generate, 1, 5),
    ]
    for name, work, target, rounds in works:
        took = race({key: partial(work, model, ids) for key, model in models.items()}, rounds)
        yield times(f"transformers / ours, {name}", took["stock"], took["ours"], at_least=target)
    kept = [kept_for_backward(partial(loss, m, ids), m.parameters()) for m in models.values()]
    yield sizes("transformers / ours, activation memory", *kept, at_least=3)
