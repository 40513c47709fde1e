"""What the Triton kernels share. Under `TRITON_INTERPRET=1` they run on CPU tensors too."""
