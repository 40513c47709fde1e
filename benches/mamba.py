"""`accelerate` at the sizes of mamba-130m, against transformers and the linear layers alone."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

from benches.harness import Result, kept_for_backward, race, sizes, times
from benches.models import TARGETS, against_products, generate, loss, prefill, tokens, train
from vortex_rs.mamba import accelerate


def against_transformers(models: dict[str, torch.nn.Module]) -> Iterator[Result]:
    ids = tokens()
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


def run() -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    stock = transformers.MambaForCausalLM(transformers.MambaConfig(num_hidden_layers=24))
    ours = accelerate(copy.deepcopy(stock))
    yield from against_transformers({"stock": stock, "ours": ours})
    yield from against_products("Mamba", ours, TARGETS)
    targets = {"prefill": 1.3, "training": 1.8, "decoding": 1.6}
    yield from against_products("Mamba", ours.to(torch.bfloat16), targets)
