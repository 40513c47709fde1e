"""Trains a character-level model of VortexSSM blocks on the Python language reference, then
writes with it one token at a time. It takes about a minute on two cores.

    python examples/char_model.py
"""

from collections.abc import Iterator
from pydoc_data.topics import topics

import click
import torch
from torch import Tensor, nn

from vortex_rs.torch import SSMState, VortexSSM

TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
WIDTH, DEPTH, BATCH, CONTEXT = 96, 2, 12, 128


class CharModel(nn.Module):
    def __init__(self, backend: str = "auto") -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(DEPTH))
        self.layers = nn.ModuleList(VortexSSM(WIDTH, backend=backend) for _ in range(DEPTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        return self.head(x)

    def step(self, token: Tensor, states: list[SSMState | None]) -> Tensor:
        """Gives the logits after one more token, and advances `states`."""
        x = self.embed(token)
        for i, (norm, layer) in enumerate(zip(self.norms, self.layers, strict=True)):
            y, states[i] = layer.step(norm(x), states[i])
            x = x + y
        return self.head(x)


def train(model: CharModel, steps: int) -> Iterator[float]:
    """Yields each step's loss, in nats per character."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows = TEXT.unfold(0, CONTEXT + 1, 1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = nn.functional.cross_entropy(
            model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.inference_mode()
def generate(model: CharModel, prompt: str, length: int) -> str:
    tokens, states = list(prompt.encode()), [None] * DEPTH
    for i in range(len(tokens) + length - 1):
        logits = model.step(torch.tensor([tokens[i]]), states)
        if i == len(tokens) - 1:
            tokens.append(int(torch.multinomial((logits / 0.7).softmax(-1), 1)))
    return bytes(tokens).decode(errors="replace")


@click.command(help=__doc__)
@click.option("--steps", default=800, show_default=True)
@click.option("--backend", default="auto", show_default=True)
def main(steps: int, backend: str) -> None:
    torch.manual_seed(0)
    model = CharModel(backend)
    for step, loss in enumerate(train(model, steps), 1):
        if step == 1 or step % 50 == 0:
            print(f"step {step:4}  loss {loss:.3f}", flush=True)
    print("\n" + generate(model, "The class ", 400))


if __name__ == "__main__":
    main()
