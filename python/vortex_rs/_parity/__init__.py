"""The cases and the measure of error behind `vortex_rs.testing`."""
