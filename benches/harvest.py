"""Harvesting: what stopping the model early saves, and memory against the size of the text."""

import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import transformers

from benches.harness import Result, private_memory, sizes, times
from vortex_rs import shards

MODEL, CONTEXT, TOKENS = "distilbert/distilgpt2", 256, 16_384
TEXT = "\n".join(topics.values())


def seconds(text: Path, layer: int) -> float:
    """From when the model is loaded until the last shard is on disk."""
    starts = []

    def progress(steps: Iterable[Any], length: int | None, label: str) -> Iterable[Any]:
        starts.append(time.perf_counter())
        return steps

    with tempfile.TemporaryDirectory() as out:
        shards.harvest(
            MODEL, text, out, layer=layer, context=CONTEXT, max_tokens=TOKENS, progress=progress
        )
        return time.perf_counter() - starts[0]


def memory(folder: Path, megabytes: int) -> int:
    text, out = folder / "long.txt", folder / f"out{megabytes}"
    size = megabytes * 10**6
    text.write_text((TEXT * (size // len(TEXT) + 1))[:size], "utf-8")
    return private_memory("harvest", folder, text, "--layer=0", "--context=1024", "--out", out)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, text = Path(temporary), Path(temporary, "text.txt")
        text.write_text(TEXT, "utf-8")
        rounds = [(seconds(text, 1), seconds(text, 6)) for _ in range(5)]
        early, whole = map(statistics.median, zip(*rounds, strict=True))
        yield times("`harvest`, layer 1 / layer 6", early, whole, at_most=0.35)
        # A narrow model, so that millions of tokens fit on the disk.
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        large, small = memory(folder, 50), memory(folder, 5)
        yield sizes("`harvest` memory, 50 MB / 5 MB of text", large, small, at_most=1.1)
