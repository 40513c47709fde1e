"""What a hook point costs in distilgpt2's forward pass."""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import vortex_rs as vx
from benches.harness import Result, race, times

MODEL, LAYER, CONTEXT = "distilbert/distilgpt2", 3, 256
# Each contender takes a turn in each round, so this many rounds resolve a few percent.
ROUNDS = 15
# Long enough for several short calls after a point is attached or removed.
BURST = 0.5


def compare(model: Any, atlas: vx.Atlas, ids: torch.Tensor, what: str) -> Iterator[Result]:
    """One model serves all contenders, since two copies of its weights differ in speed."""
    points = []

    def detach() -> None:
        while points:
            points.pop().remove()

    def attach(hooks: int) -> None:
        if not points or len(points[0]._forward_hooks) != hooks:
            detach()
            points.append(atlas.attach(model, LAYER))
            for _ in range(hooks):
                points[0].register_forward_hook(lambda module, args, clean: clean.clone())

    before = {"plain": detach, "no hook": lambda: attach(0), "one hook": lambda: attach(1)}
    took = race(dict.fromkeys(before, lambda: model(ids)), ROUNDS, BURST, before)
    detach()
    for case in ("no hook", "one hook"):
        work = f"distilgpt2 on {what}, `attach` with {case} / no point"
        yield times(work, took[case], took["plain"], at_most=1.05)


@torch.no_grad()
def run() -> Iterator[Result]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    ids = torch.tensor(text[: 16 * CONTEXT]).view(16, CONTEXT)
    h = model.base_model(ids, output_hidden_states=True).hidden_states[LAYER]
    atlas = vx.fit_atlas(h, ids)
    yield from compare(model, atlas, ids[:4], f"4 × {CONTEXT} tokens")
    yield from compare(model, atlas, ids[:1, :16], "16 tokens")
