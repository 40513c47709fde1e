"""Tiny models of the ten families that `accelerate` takes."""

import pytest
import torch
import transformers

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
ATTENTION = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
# At the default rank of 1, FalconMamba's norm of delta would be a step function.
MAMBA = {"state_size": 5, "time_step_rank": 4}
HEADS = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 5, "mamba_chunk_size": 4}
ZAMBA = {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 5}
FALCON_H1 = ATTENTION | HEADS | {"mamba_d_ssm": 32, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7]}

# Each has its model type and options.
FIRST_GENERATION = {
    "mamba": ("mamba", MAMBA),
    "falcon": ("falcon_mamba", MAMBA),
    "jamba": (
        "jamba",
        ATTENTION
        | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"mamba_d_state": 5, "mamba_dt_rank": 3},
    ),
    "zamba": ("zamba", ATTENTION | ZAMBA | {"mamba_dt_rank": 3}),
}
SECOND_GENERATION = {
    "mamba2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 17, "chunk_size": 4},
    ),
    "bamba": ("bamba", ATTENTION | HEADS | {"attn_layer_indices": [1]}),
    "falcon_h1": ("falcon_h1", FALCON_H1 | {"mamba_rms_norm": True}),
    "granite": (
        "granitemoehybrid",
        ATTENTION
        | HEADS
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 8}
        | {"num_local_experts": 0},
    ),
    "nemotron": (
        "nemotron_h",
        ATTENTION
        | {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "chunk_size": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5},
    ),
    "zamba2": ("zamba2", ATTENTION | ZAMBA | {"n_mamba_heads": 4, "chunk_size": 4}),
}
FAMILIES = FIRST_GENERATION | SECOND_GENERATION
# Parameters for a test of every family. All but three are marked slow.
EACH_FAMILY = [
    name if name in ("mamba", "jamba", "falcon_h1") else pytest.param(name, marks=pytest.mark.slow)
    for name in FAMILIES
]


def build(family, **changes):
    """With weights large enough that the scan matters."""
    torch.manual_seed(0)
    kind, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **SMALL | options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, 1)
            elif "norm" in name:
                parameter.uniform_(0.7, 1.3)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()
