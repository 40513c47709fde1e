"""The scan's forward and backward passes together, on the CPU."""

from collections.abc import Iterator

from benches import peers
from benches.harness import Result, kept_for_backward, race, sizes, times
from benches.peers import scan_inputs, with_backward
from benches.scan import BATCH, DIM, LENGTH, N


def run() -> Iterator[Result]:
    long, short = scan_inputs(BATCH, LENGTH, DIM, N), scan_inputs(BATCH, 512, DIM, N)
    took = race(
        {
            "forward": lambda: peers.ours(long),
            "both": with_backward(peers.ours, long),
            "short": with_backward(peers.ours, short),
            "torch loop": with_backward(peers.torch_loop, short),
            "mambapy": with_backward(peers.mambapy_scan, short),
        }
    )
    yield times("forward and backward / forward", took["both"], took["forward"], at_most=5)
    for peer in ("torch loop", "mambapy"):
        work = f"{peer} / ours, forward and backward, length 512"
        yield times(work, took[peer], took["short"], at_least=30)
    leaves = [tensor.requires_grad_() for tensor in long.values()]
    kept = kept_for_backward(lambda: peers.ours(long), leaves)
    yield sizes("memory kept for backward / u", kept, long["u"].nbytes, at_most=1)
