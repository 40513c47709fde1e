"""What every operator shares: schema, checks, routing, autograd, vmap and parity."""
