"""What sending a script's CUDA to the CPU costs in decoding, where wrappers matter most.

The redirection lasts, so it is timed in a process of its own.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benches.harness import Result, race, times
from vortex_rs._stand_ins import cuda
from vortex_rs.mamba import InferenceParams, MambaConfig, MambaLMHeadModel


@torch.inference_mode()
def measure(layer: str) -> dict[str, float]:
    """The two sides take turns by putting torch's own functions back."""
    owners = torch, torch.Tensor
    plain = [
        {name: getattr(owner, name) for name in dir(owner) if name[0] != "_"} for owner in owners
    ]
    cuda.redirect()
    swaps = [
        (owner, name, (old, vars(owner)[name]))
        for owner, functions in zip(owners, plain, strict=True)
        for name, old in functions.items()
        if getattr(vars(owner).get(name), "__wrapped__", None) is old
    ]

    def use(side: int) -> None:
        for owner, name, pair in swaps:
            if getattr(owner, name) is not pair[side]:
                setattr(owner, name, pair[side])

    model = MambaLMHeadModel(MambaConfig(768, 0, 24, ssm_cfg={"layer": layer}))
    params = InferenceParams(1, 1, seqlen_offset=1)
    token = partial(model, torch.ones(1, 1, dtype=torch.long), inference_params=params)
    sides = {"redirected": partial(use, 1), "plain": partial(use, 0)}
    return race(dict.fromkeys(sides, token), 41, before=sides)


def run() -> Iterator[Result]:
    for layer in ("Mamba1", "Mamba2"):
        took = subprocess.check_output([sys.executable, "-m", __name__, layer]).split()
        yield times(f"one token of {layer}, redirected / not", *map(float, took), at_most=1.03)


if __name__ == "__main__":
    print(*measure(sys.argv[1]).values())
