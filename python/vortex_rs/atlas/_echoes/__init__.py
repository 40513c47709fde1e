"""Finds the latents of a dictionary that only repeat a token's position, frequency or identity."""

from vortex_rs.atlas._echoes.counter import EchoCounter, echoes
from vortex_rs.atlas._echoes.result import Echoes

__all__ = ["EchoCounter", "Echoes", "echoes"]
