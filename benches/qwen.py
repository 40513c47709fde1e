"""An accelerated model at the sizes of Qwen3.5-0.8B, against its linear layers alone."""

from collections.abc import Iterator

import torch
import transformers

from benches import models
from benches.harness import Result
from vortex_rs import accelerate

CONFIG = transformers.Qwen3_5TextConfig(
    vocab_size=248_320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    model = accelerate(transformers.Qwen3_5ForCausalLM(CONFIG))
    yield from models.against_products("Qwen3.5", model, models.TARGETS, 3, against_torch=1.2)
