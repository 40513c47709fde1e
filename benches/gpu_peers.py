"""The scans on a GPU, against a torch loop, transformers and, if it is installed, mamba_ssm."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch

from benches import gpu, peers
from benches.gpu import Scan, seconds
from benches.harness import Result, times
from benches.peers import Inputs, ssd_inputs, with_backward


def original(x: Inputs) -> torch.Tensor:
    from mamba_ssm import selective_scan_fn

    return selective_scan_fn(**x, delta_softplus=True)


def transformers_scan(x: Inputs) -> torch.Tensor:
    """Without mamba_ssm, this is plain torch too."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    given = [x[name] for name in ("x", "dt", "A", "B", "C")]
    return mamba2_chunk_scan(*given, chunk_size=256, D=x["D"], dt_softplus=True)


def both_passes(work: str, scans: tuple[Scan, Scan], x: Inputs) -> Iterator[Result]:
    yield times(f"{work}, forward", *(seconds(partial(scan, x)) for scan in scans))
    yield times(
        f"{work}, forward and backward", *(seconds(with_backward(scan, x)) for scan in scans)
    )


def run() -> Iterator[Result]:
    for shape in (gpu.WIDE, gpu.LONG):
        x = gpu.inputs(shape)
        took = (seconds(partial(scan, x)) for scan in (peers.torch_loop, peers.ours))
        yield times(f"{shape}: torch loop / ours, forward", *took)
        if importlib.util.find_spec("mamba_ssm") is not None:
            scans = original, peers.ours_by_time
            yield from both_passes(f"{shape}: mamba_ssm / ours", scans, gpu.by_time(x))
    for sizes in gpu.SSD_SHAPES:
        x, work = ssd_inputs(sizes, gpu.DEVICE), f"{sizes}: transformers / `ssd_scan`"
        yield from both_passes(work, (transformers_scan, peers.ours_ssd), x)
