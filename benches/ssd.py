"""Mamba-2's scan at the sizes of mamba2-130m, against ggml and the processor's peak."""

from collections.abc import Iterator

import torch

from benches.ggml import ssm_scan
from benches.harness import Call, Result, kept_for_backward, race, sizes, times
from benches.limits import MULTIPLY_ADDS, multiply_adds
from benches.peers import ours_ssd as ours
from benches.peers import ssd_inputs

SHAPE = (1, 2048, 24, 64)


def run() -> Iterator[Result]:
    x = ssd_inputs(SHAPE)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in x.items()}
    grad_y, bare = torch.randn(SHAPE), {name: x[name] for name in x if name != "D"}

    with ssm_scan(**bare) as theirs:
        torch.testing.assert_close(theirs(), ours(bare), rtol=1e-3, atol=1e-3)
        calls: dict[str, Call] = {
            "forward": lambda: ours(x),
            "both": lambda: torch.autograd.grad(ours(leaves), list(leaves.values()), grad_y),
            "ggml": theirs,
            "peak": multiply_adds,
        }
        took = race(calls, rounds=9, burst=0.3)
    peak = took["peak"] * 2 * x["x"].numel() * x["B"].shape[3] / MULTIPLY_ADDS
    yield times("ggml / `ssd_scan` forward", took["ggml"], took["forward"], at_least=3)
    work = "`ssd_scan` forward / two multiply-adds per update at peak"
    yield times(work, took["forward"], peak, at_most=2)
    work = "`ssd_scan` forward and backward / forward"
    yield times(work, took["both"], took["forward"], at_most=4.5)
    kept = kept_for_backward(lambda: ours(leaves), leaves.values())
    yield sizes("`ssd_scan` memory kept for backward / x", kept, x["x"].nbytes, at_most=1)
