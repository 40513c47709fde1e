"""The nuisance atlas. Its public names are exported by `vortex_rs`."""
