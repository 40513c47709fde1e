"""An accelerated model at the sizes of mamba2-130m, against its linear layers alone."""

from collections.abc import Iterator

import torch
import transformers

from benches import models
from benches.harness import Result
from vortex_rs.mamba import accelerate

CONFIG = transformers.Mamba2Config(
    vocab_size=50288,
    hidden_size=768,
    num_hidden_layers=24,
    num_heads=24,
    n_groups=1,
    tie_word_embeddings=True,
)
TARGETS = {
    torch.float32: models.TARGETS,
    torch.bfloat16: {"prefill": 1.8, "training": 2.4},
}


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    model = accelerate(transformers.Mamba2ForCausalLM(CONFIG))
    for dtype, targets in TARGETS.items():
        yield from models.against_products("Mamba-2", model.to(dtype), targets)
