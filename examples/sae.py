"""Does cleaning help a sparse autoencoder? This trains a small TopK one on distilgpt2's activations
three times: raw, cleaned by the default atlas, and cleaned with token effects too. It compares them
on held-out text, also when spliced into the model. It takes about five minutes on two cores.

    python examples/sae.py

An *echo* is a latent of which position, or what tokens of one frequency share, explains over 10% of
the variance. A *single-token latent* has over half of its squared activation on one token.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
import torch
import transformers
from torch import Tensor, nn

import vortex_rs as vx

MODEL, LAYER, CONTEXT, STEPS = "distilbert/distilgpt2", 3, 256, 1200
LATENTS, ACTIVE, BATCH = 1024, 16, 1024
ECHO, SINGLE_TOKEN = 0.1, 0.5
# The first row of a window is a sink, which every atlas here leaves out and `splice` leaves alone.
CONFIGS = {
    "raw": vx.AtlasConfig(positional_harmonics=0, token_frequency_degree=0, sink_positions=1),
    "default atlas": vx.AtlasConfig(sink_positions=1),
    "1,000 token effects": vx.AtlasConfig(sink_positions=1, token_effects=1000),
}


class TopKAutoencoder(nn.Module):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.scale = float(rows.var(0).mean().sqrt())
        directions = nn.functional.normalize(torch.randn(LATENTS, rows.shape[1]))
        self.encoder, self.decoder = nn.Parameter(directions.clone()), nn.Parameter(directions)
        self.threshold = nn.Parameter(torch.zeros(LATENTS))
        self.centre = nn.Parameter(torch.zeros(rows.shape[1]))

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The values of each row's active latents, and their indices."""
        inputs = rows / self.scale - self.centre.detach()
        values, which = nn.functional.linear(inputs, self.encoder, self.threshold).topk(ACTIVE)
        return values.relu(), which

    def forward(self, rows: Tensor) -> Tensor:
        values, which = self.encode(rows)
        decoder = nn.functional.normalize(self.decoder)
        sums = nn.functional.embedding_bag(which, decoder, per_sample_weights=values, mode="sum")
        return (sums + self.centre) * self.scale


def train(rows: Tensor, steps: int) -> TopKAutoencoder:
    torch.manual_seed(0)
    autoencoder = TopKAutoencoder(rows)
    optimizer = torch.optim.Adam(autoencoder.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(1, 5 * (1 - i / steps)))
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (BATCH,))]
        loss = nn.functional.mse_loss(autoencoder(batch), batch) / autoencoder.scale**2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return autoencoder.requires_grad_(False)


@torch.no_grad()
def cross_entropy(model: nn.Module, windows: Tensor) -> float:
    total = 0.0
    for ids in windows.split(4):
        logits = model(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        total += float(nn.functional.cross_entropy(logits, ids[:, 1:].flatten())) * len(ids)
    return total / len(windows)


@torch.no_grad()
def activations(model: nn.Module, windows: Tensor, layer: int) -> Tensor:
    options = {"output_hidden_states": True, "use_cache": False}
    batches = windows.split(8)
    return torch.cat([model.base_model(ids, **options).hidden_states[layer] for ids in batches])


@dataclass(frozen=True)
class Result:
    name: str
    echoes: vx.Echoes
    # These three are shares of the raw activations' variance.
    position_left: float
    frequency_left: float
    unexplained: float
    cross_entropy: float

    def cells(self) -> dict[str, str]:
        return {
            "input": self.name,
            "position left": f"{self.position_left:.2%}",
            "frequency left": f"{self.frequency_left:.2%}",
            "position echoes": str((self.echoes.position > ECHO).sum()),
            "frequency echoes": str((self.echoes.frequency > ECHO).sum()),
            "single-token latents": str((self.echoes.top_token_share > SINGLE_TOKEN).sum()),
            "unexplained variance": f"{self.unexplained:.1%}",
            "cross-entropy": f"{self.cross_entropy:.3f}",
        }


def compare(
    model: nn.Module, seen: Tensor, unseen: Tensor, layer: int, steps: int
) -> Iterator[Result]:
    """Fits and trains on the windows of token ids in `seen`, and measures on those in `unseen`."""
    x, held_out = activations(model, seen, layer), activations(model, unseen, layer)
    counts = torch.bincount(seen.flatten())
    for name, config in CONFIGS.items():
        atlas = vx.fit_atlas(x, seen, config=config)
        autoencoder = train(atlas.transform(x, seen)[atlas.keep_mask(x, seen)], steps)

        clean, kept = atlas.transform(held_out, unseen), atlas.keep_mask(held_out, unseen)
        values, which = autoencoder.encode(clean)
        found = vx.echoes(
            values, unseen, indices=which, n_latents=LATENTS, exclude=~kept, token_counts=counts
        )
        left = atlas.evaluate(held_out, unseen).after
        error = nn.functional.mse_loss(autoencoder(clean[kept]), clean[kept])
        unexplained = float(error / held_out[kept].var(0, correction=0).mean())
        with atlas.splice(model, autoencoder, layer):
            spliced = cross_entropy(model, unseen)
        yield Result(name, found, left["position"], left["frequency"], unexplained, spliced)


def python_reference() -> str:
    """The language reference that ships with Python, as text.

    Its topics quote each other, so each paragraph is kept only once. Otherwise held-out text would
    also be in the training text.
    """
    paragraphs = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def prepare(name: str, text: str, context: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and at most 400 windows of the text, of which every sixth is held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)
    windows = torch.from_numpy(ids[: len(ids) // context * context]).view(-1, context)[:400]
    if len(windows) < 6:
        raise click.ClickException(
            f"the text has {len(ids)} tokens; it needs {6 * context} or more"
        )
    held = torch.arange(len(windows)) % 6 == 5
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return model, windows[~held], windows[held]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default=MODEL)
@click.option("--layer", default=LAYER)
@click.option("--context", default=CONTEXT)
@click.option("--steps", default=STEPS)
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A UTF-8 file, in place of the language reference that ships with Python.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the raw autoencoder's worst echoes in this file, such as echoes.png.",
)
def main(
    name: str, layer: int, context: int, steps: int, text: Path | None, plot: Path | None
) -> None:
    start = time.perf_counter()
    words = python_reference() if text is None else text.read_text("utf-8-sig")
    model, seen, unseen = prepare(name, words, context)
    print(
        f"{name}, layer {layer}: {seen.numel():,} tokens to train on, {unseen.numel():,} held out"
    )
    print(f"The model's own cross-entropy is {cross_entropy(model, unseen):.3f}.\n")
    for number, result in enumerate(compare(model, seen, unseen, layer, steps)):
        cells = result.cells()
        if number == 0:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
            if plot is not None:
                result.echoes.plot().savefig(plot)
        print(f"| {' | '.join(cells.values())} |", flush=True)
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
