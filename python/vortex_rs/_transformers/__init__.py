"""`accelerate`, which switches the state-space layers of a transformers model to our kernels.

A *mixer* is transformers' name for a state-space layer, and a *backbone* is the module that holds a
model's layers. To add a model family, add a row to the table in `families.py`.
"""
