"""Trains a sparsify dictionary on cleaned activations, and evaluates it in a new process.

    pip install eai-sparsify
    python examples/with_sparsify.py train my-sae
    python examples/with_sparsify.py evaluate my-sae

The text is Python's language reference, which needs no download. It is far too short for a useful
dictionary, so put your own corpus in `windows`.
"""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import vortex_rs as vx
from vortex_rs import shards

# This example runs on the CPU. sparsify chooses its decoder when it is imported.
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
import sparsify

CONTEXT, HELD_OUT, BATCH = 128, 16, 8
model_option = click.option("--model", "name", default="distilbert/distilgpt2", show_default=True)


def windows(tokenizer: Any) -> tuple[Dataset, Dataset]:
    """Windows of token ids that each start with the BOS token: those to train on, and the rest."""
    ids = tokenizer("\n".join(topics.values()), add_special_tokens=False, verbose=False).input_ids
    starts = range(0, len(ids) - CONTEXT, CONTEXT - 1)
    rows = [[tokenizer.bos_token_id, *ids[start : start + CONTEXT - 1]] for start in starts]
    split = Dataset.from_dict({"input_ids": rows}).train_test_split(HELD_OUT, seed=0)
    return split["train"], split["test"]


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=Path)
@model_option
@click.option("--layer", default="3", show_default=True, help="An index, or a module's name.")
@click.option("--steps", default=100, show_default=True)
def train(folder: Path, name: str, layer: str, steps: int) -> None:
    """Fits an atlas, trains a dictionary at its hook point, and saves both in FOLDER."""
    # sparsify names modules within the base model, and training does not need the head.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).base_model
    tokenizer = AutoTokenizer.from_pretrained(name)
    seen, _ = windows(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        site = int(layer) if layer.isdecimal() else layer
        options = {"layer": site, "context": CONTEXT, "max_tokens": 256 * CONTEXT}
        atlas = shards.fit(shards.harvest(model, seen, scratch, tokenizer=tokenizer, **options))
    folder.mkdir(parents=True, exist_ok=True)
    atlas.save(folder / "atlas.safetensors")

    point, dims = atlas.attach(model), atlas.coefficients.shape[1]
    config = sparsify.TrainConfig(
        sparsify.SaeConfig(expansion_factor=2, k=min(32, dims // 2)),
        hookpoints=[point.name],
        batch_size=BATCH,
        log_to_wandb=False,
        save_dir=str(folder),
        run_name="dictionary",
    )
    batches = seen.take(min(steps * BATCH, len(seen))).with_format("torch")
    sparsify.Trainer(config, batches, model).fit()


@main.command()
@click.argument("folder", type=Path)
@model_option
@torch.no_grad()
def evaluate(folder: Path, name: str) -> None:
    """Prints the model's cross-entropy on held-out text, with and without FOLDER's dictionary."""
    atlas = vx.Atlas.load(folder / "atlas.safetensors")
    [sae] = sparsify.Sae.load_many(folder / "dictionary", local=True).values()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    _, unseen = windows(AutoTokenizer.from_pretrained(name))
    ids = torch.tensor(unseen[:]["input_ids"])

    print(f"without the dictionary: {model(ids, labels=ids).loss:.6f}")
    with atlas.splice(model, lambda rows: sae(rows).sae_out):
        print(f"with it, by splice: {model(ids, labels=ids).loss:.6f}")
    with atlas.splice(model, torch.zeros_like):
        print(f"with zeros in its place: {model(ids, labels=ids).loss:.6f}")


if __name__ == "__main__":
    main()
