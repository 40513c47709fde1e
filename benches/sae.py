"""What cleaning does for the autoencoder of `examples/sae.py`. It downloads distilgpt2."""

from collections.abc import Iterator

from benches.harness import Result
from examples import sae


def run() -> Iterator[Result]:
    model, seen, unseen = sae.prepare(sae.MODEL, sae.python_reference(), sae.CONTEXT)
    found = [row.echoes for row in sae.compare(model, seen, unseen, sae.LAYER, sae.STEPS)]
    raw, default, _ = ((each.position > sae.ECHO).sum() for each in found)
    work = "position echoes, with the default atlas / raw"
    yield Result(work, default / raw, f"{default} / {raw} latents", at_most=1 / 3)
    raw, _, tokens = ((each.top_token_share > sae.SINGLE_TOKEN).sum() for each in found)
    work = "single-token latents, with token effects / raw"
    yield Result(work, tokens / raw, f"{tokens} / {raw} latents")
