"""Trains a SAELens dictionary on cleaned activations, and evaluates it in a new process.

    pip install sae-lens
    python examples/with_saelens.py train my-sae
    python examples/with_saelens.py evaluate my-sae

The text is Python's language reference, which needs no download. It is far too short for a useful
dictionary, so put your own corpus in `windows`.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import sae_lens
import torch
from datasets import Dataset
from sae_lens.evals import EvalConfig, run_evals
from sae_lens.load_model import HookedProxyLM
from sae_lens.training.activation_scaler import ActivationScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import vortex_rs as vx
from vortex_rs import shards

CONTEXT, HELD_OUT, BATCH = 128, 16, 1024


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
@click.option("--model", "name", default="distilbert/distilgpt2", show_default=True)
@click.option("--layer", default="3", show_default=True, help="An index, or a module's name.")
@click.option("--steps", default=100, show_default=True)
def train(folder: Path, name: str, layer: str, steps: int) -> None:
    """Fits an atlas, trains a dictionary at its hook point, and saves both in FOLDER."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    seen, _ = windows(tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        site = int(layer) if layer.isdecimal() else layer
        options = {"layer": site, "context": CONTEXT, "max_tokens": 256 * CONTEXT}
        atlas = shards.fit(shards.harvest(model, seen, scratch, tokenizer=tokenizer, **options))
    folder.mkdir(parents=True, exist_ok=True)
    atlas.save(folder / "atlas.safetensors")

    point, dims = atlas.attach(model), atlas.coefficients.shape[1]
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_lens.TopKTrainingSAEConfig(d_in=dims, d_sae=2 * dims, k=min(32, dims // 2)),
        model_name=name,
        model_class_name="AutoModelForCausalLM",
        hook_name=point.name,
        context_size=CONTEXT,
        # The point gives 0 at the sinks, and there is nothing to learn from those rows.
        seqpos_slice=(atlas.sink_positions, None),
        training_tokens=steps * BATCH,
        train_batch_size_tokens=BATCH,
        lr=2e-3,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(folder),
    )
    proxy = HookedProxyLM(model, tokenizer, [point.name])
    sae_lens.LanguageModelSAETrainingRunner(config, seen, override_model=proxy).run()


@main.command()
@click.argument("folder", type=Path)
@torch.no_grad()
def evaluate(folder: Path) -> None:
    """Prints the model's cross-entropy on held-out text, with and without FOLDER's dictionary."""
    sae, atlas = sae_lens.SAE.load_from_disk(folder), vx.Atlas.load(folder / "atlas.safetensors")
    name = sae.cfg.metadata.model_name
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    _, unseen = windows(tokenizer)
    ids = torch.tensor(unseen[:]["input_ids"])

    with atlas.attach(model) as point:
        proxy = HookedProxyLM(model, tokenizer, [point.name])
        store = sae_lens.ActivationsStore.from_sae(proxy, sae, unseen)
        config = EvalConfig(HELD_OUT, n_eval_reconstruction_batches=1, compute_ce_loss=True)
        # The atlas already decides which rows the dictionary replaces.
        found, _ = run_evals(
            sae, store, proxy, ActivationScaler(), config, exclude_special_tokens=False
        )
    losses = found["model_performance_preservation"]
    print(f"without the dictionary: {losses['ce_loss_without_sae']:.6f}")
    print(f"with it, by run_evals: {losses['ce_loss_with_sae']:.6f}")
    with atlas.splice(model, sae):
        print(f"with it, by splice: {model(ids, labels=ids).loss:.6f}")
    print(f"with zeros in its place: {losses['ce_loss_with_ablation']:.6f}")


if __name__ == "__main__":
    main()
