"""Plumbing with no subject of its own: arrays, argument checks, errors, files and threads."""
