"""`accelerate`, which switches the Mamba layers of transformers models to our kernels."""
