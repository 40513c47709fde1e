"""Tiny models of the families that `accelerate` takes."""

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

EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
QWEN_MOE = EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8}
DELTA_NET = ATTENTION | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 5}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_value_head_dim": 6}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
QWEN3_5 = DELTA_NET | {"rope_parameters": ROPE | {"mrope_section": [1, 1, 1]}}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
# Each query picks two groups of two keys. With many heads, the indexer's scores have no ties at 0.
QWEN4 = QWEN3_5 | INDEXED | {"hc_count": 2, "hc_lowrank": 4, "indexer_compress_ratio": 2}
QWEN4 |= {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
# The end token is outside the prompts, but generation is not to stop at it.
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 8, "heads_per_ngram": 2, "eos_token_id": 0}
NGRAMS |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 1}
LATENT = ATTENTION | EXPERTS | {"kv_lora_rank": 8, "v_head_dim": 8, "qk_nope_head_dim": 4}
LATENT |= {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
KIMI = LATENT | {"linear_head_dim": 6, "linear_num_heads": 3}
GLM = KIMI | INDEXED | {"q_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 2, "index_kpool": 2}
GLM |= {"index_topk": 4, "index_head_dim": 8, "index_n_heads": 24}
SLIDING = {"num_hidden_layers": 3, "sliding_window": 4}
# With keys this short, a document's first output can be nearly 0. At the default epsilon, the norm
# after it would magnify one rounding of the weights to half the tests' limit.
STEADY = {"rms_norm_eps": 1e-2}
DELTA_RULE = {
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_MOE | STEADY),
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | STEADY),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN_MOE | STEADY),
    "qwen4": ("qwen4_text", QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe_text", QWEN4 | QWEN_MOE | NGRAMS),
    "qwen4_exp": ("qwen4_exp_text", QWEN4 | QWEN_MOE | NGRAMS),
    "olmo": ("olmo_hybrid", DELTA_NET),
    "lara": (
        "lara_mini",
        DELTA_NET
        | QWEN_MOE
        | SLIDING
        | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    ),
    "kimi": ("kimi_linear", KIMI | {"qk_rope_head_dim": 4}),
    "glm": ("glm5_next_text", GLM),
    "bailing": ("bailing_hybrid", LATENT | {"qk_rope_head_dim": 4, "head_dim": 7}),
}
LFM = ATTENTION | {"layer_types": ["conv", "full_attention"]}
INKLING = ATTENTION | EXPERTS | {"layer_types": ["hybrid_sliding", "hybrid"], "n_routed_experts": 2}
INKLING |= {"head_dim": 8, "swa_head_dim": 8, "swa_num_attention_heads": 2, "d_rel": 4}
INKLING |= {"swa_num_key_value_heads": 2, "sliding_window_size": 4, "rel_extent": 6}
INKLING2 = INKLING | {"log_scaling_n_floor": 3, "n_layers_per_attn_res_block": 1}
INKLING2 |= {"unpadded_vocab_size": 50}
CONVOLUTION = {
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 4}),
    "lfm2_moe": ("lfm2_moe", LFM | EXPERTS | {"num_experts": 2, "num_dense_layers": 1}),
    "lfm3": (
        "lfm3",
        LFM
        | SLIDING
        | {"layer_types": ["conv", "sliding_attention", "full_attention"], "head_dim": 8},
    ),
    "inkling": ("inkling_text", INKLING | {"logits_mup_width_multiplier": 1.0}),
    "inkling2": ("inkling2_text", INKLING2),
    "inkling2_loop": (
        "inkling2_loop_text",
        INKLING2
        | {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]}
        | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2},
    ),
}
STATE_SPACE = FIRST_GENERATION | SECOND_GENERATION
FAMILIES = STATE_SPACE | DELTA_RULE | CONVOLUTION
# These refuse padding within a document, and these take packed documents only in a first call.
COUNTS_PADDING = ("qwen4_moe", "qwen4_exp", "lara", "lfm3", "inkling", "inkling2", "inkling2_loop")
HAS_INDEXER = ("qwen4", "qwen4_moe", "qwen4_exp", "glm")


def each_of(names):
    """Parameters for a test of these families. All but a few are marked slow."""
    quick = ("mamba", "jamba", "falcon_h1", "qwen3_5")
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


EACH_FAMILY = each_of(FAMILIES)


def build(family, **changes):
    """With weights large enough that the scan matters."""
    torch.manual_seed(0)
    kind, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **SMALL | options | changes)
    if family != "glm":
        return randomised(transformers.AutoModelForCausalLM.from_config(config))
    # It comes only with a vision tower.
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
    vision |= {"out_hidden_size": 16, "projection_intermediate_size": 8, "patch_size": 2}
    config = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
    return randomised(transformers.Glm5NextForConditionalGeneration(config))


def randomised(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, 1)
            elif "norm" in name:
                parameter.uniform_(0.7, 1.3)
            else:
                parameter.normal_(0, (parameter.shape or (1,))[-1] ** -0.5)
    return model.eval()
