"""What token effects do for the autoencoder of `examples/sae.py`. It downloads distilgpt2."""

from collections.abc import Iterator

from benches.harness import Result
from examples import sae


def run() -> Iterator[Result]:
    model, seen, unseen = sae.prepare(sae.MODEL, sae.python_reference(), sae.CONTEXT)
    raw, _, tokens = (
        row.frequency_echoes for row in sae.compare(model, seen, unseen, sae.LAYER, sae.STEPS)
    )
    work = "frequency echoes, with token effects / raw"
    yield Result(work, tokens / raw, f"{tokens} / {raw} latents", at_most=1 / 3)
