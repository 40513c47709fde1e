import shutil

import tokenizers
import torch
import transformers


def save_tiny_model(folder):
    """A small Llama with random weights, whose tokens are bytes after a BOS."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: i for i, token in enumerate(["<s>", *sorted(bytes_.alphabet())])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = bytes_(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=256,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def with_tokenizer_settings(folder, tiny_model, frame=None, **settings):
    """A copy of the tiny model. `frame` is where special tokens go, such as "<s> $A ~"."""
    shutil.copytree(tiny_model, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
    if frame:
        special = [(each, tokenizer.vocab[each]) for each in frame.split() if each != "$A"]
        processor = tokenizers.processors.TemplateProcessing(frame, None, special)
        tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(folder)
    return folder
