"""Runs a transformers model over texts, and saves its activations as shards."""
