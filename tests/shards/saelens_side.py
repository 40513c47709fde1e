"""Runs in the environment of SAELens: `write|read MODEL CACHE OUT.npz` saves what it reads."""

import sys

import numpy as np
from datasets import Dataset
from sae_lens import ActivationsStore, CacheActivationsRunner, CacheActivationsRunnerConfig

action, model, cache, out = sys.argv[1:]
config = CacheActivationsRunnerConfig(
    dataset_path="unused",
    model_name=model,
    model_class_name="AutoModelForCausalLM",
    model_batch_size=4,
    hook_name="model.layers.0",
    d_in=16,
    training_tokens=24 * 32,
    context_size=32,
    new_cached_activations_path=cache,
    buffer_size_gb=8.5 * 32 * 16 * 4 / 1e9,
    device="cpu",
)
tokens = np.random.default_rng(0).zipf(1.3, (24, 32)) % 257
runner = CacheActivationsRunner(config, override_dataset=Dataset.from_dict({"tokens": tokens}))
if action == "write":
    runner.run()
store = ActivationsStore.from_cache_activations(runner.model, config)
batches = [store.get_raw_llm_batch() for _ in range(6)]
x, ids = (np.concatenate(each) for each in zip(*batches, strict=True))
dataset = Dataset.load_from_disk(cache)
flags = {name: dataset[:][name] for name in {"exclude"} & set(dataset.column_names)}
np.savez(out, x=x.reshape(24, 32, 16), ids=ids.reshape(24, 32), **flags)
