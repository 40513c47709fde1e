"""What every operator shares: its schema, checks, routing, autograd, vmap and parity checks."""
