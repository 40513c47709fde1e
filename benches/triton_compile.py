"""Compiles the Triton kernels without a GPU, as real calls would, and reads the machine code.

    python -m benches.triton_compile [--arch 90] [CALL]...

It needs a process in which Triton's interpreter is off. It prints one JSON object a kernel.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import torch
import triton
from triton.backends.compiler import GPUTarget

from vortex_rs.torch._backends.triton import launch
from vortex_rs.torch._ops import CONV, CONV_STEP, SCAN, SCAN_STEP
from vortex_rs.torch._ops.scan.triton import steps

H100_PROCESSORS = 132
# The shape, n, dtype, whether time is the contiguous axis, and whether every option is on.
CALLS = {
    "wide": ((8, 2048, 8192), 16, torch.bfloat16, False, False),
    "wide, n 32": ((8, 2048, 8192), 32, torch.bfloat16, False, False),
    "long": ((1, 32768, 2048), 16, torch.bfloat16, False, False),
    "time-contiguous": ((8, 2048, 8192), 16, torch.float16, True, False),
    "time-contiguous, odd length": ((8, 2047, 8192), 16, torch.bfloat16, True, False),
    "ragged, all options": ((2, 131, 19), 16, torch.float32, False, True),
    "all options, n 32": ((1, 4096, 1536), 32, torch.float32, False, True),
    "step": ((1, 1, 8192), 16, torch.bfloat16, False, False),
    "step, all options, n 128": ((4, 1, 1536), 128, torch.float16, False, True),
    # Triton makes a constant of every integer that is 1.
    "ones": ((1, 1, 1), 1, torch.float32, False, True),
}


def call(shape: tuple[int, ...], n: int, dtype: torch.dtype, by_time: bool, full: bool) -> None:
    """Runs the operators' own host code on meta tensors."""
    batch, length, dim = shape
    with torch.device("meta"):
        u = torch.empty(shape, dtype=dtype)
        u = u.mT.contiguous().mT if by_time else u
        B, A, D = u.new_empty(batch, length, 1, n), torch.empty(dim, n), torch.empty(dim)
        flags = torch.empty(batch, length, dtype=torch.bool) if full else None
        resumes = full or length == 1
        state = torch.empty(batch, dim, n) if resumes else None
        history = u.new_empty(batch, dim, 3) if resumes else None
        scan = (u, u, A, B, B, D, u, D if full else None, state, flags, flags, True, True)
        conv = (u, u.new_empty(dim, 4), D if full else None, history, flags, flags, full or by_time)
    trains = full or length > 1
    checkpoints = SCAN.forward(True, "triton", trains, *scan)[2]
    CONV.forward(True, "triton", *conv)
    if trains:
        SCAN.backward(True, "triton", checkpoints, u, state, *scan)
        CONV.backward(True, "triton", u, history, *conv)
    if length == 1:
        decode(u, n, full)


def decode(u: torch.Tensor, n: int, full: bool) -> None:
    batch, _, dim = u.shape
    with torch.device("meta"):
        A, D, B = torch.empty(1, dim, n), torch.empty(1, dim), u.new_empty(batch, 1, n)
        state, history = torch.empty(batch, 1, dim, n), u.new_empty(batch, dim, 4)
        indices = torch.empty(batch, dtype=torch.int32) if full else None
    for operator, inputs in (
        (SCAN_STEP, (u, state, u, A, B, B, D, u, D, indices, True)),
        (CONV_STEP, (u, history, u.new_empty(dim, 4), D[0], indices, indices, True)),
    ):
        operator.kernels("triton").step(operator.inputs.type(*inputs), u)


def inspect(compiled: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage, code = (
            subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin], text=True)
            for flag in ("-res-usage", "-sass")
        )
    fields = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", usage)}
    return {
        "registers": fields["REG"],
        "spilled_bytes": fields["STACK"] + fields["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
        "code": code,
    }


def instructions_per_tile(code: str, slices: int) -> int:
    """Those of the loops that take an exp. An innermost one with shuffles runs for each slice."""
    lines = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", code)}
    jumps = ((at, re.search(r"BRA.*0x(\w+)", text)) for at, text in lines.items())
    loops = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    count = 0
    for first, last in sorted(loops, key=lambda loop: loop[1] - loop[0]):
        span = range(first, last + 1, 16)
        body = " ".join(own := [lines.pop(at) for at in span if at in lines])
        if "MUFU.EX2" in body:
            count += len(own) * (slices if "SHFL" in body and len(own) == len(span) else 1)
    return count


def compile_all(arch: int, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    found: list[dict[str, Any]] = []

    def compile_only(kernel: Any, programs: int, _: Any, *args: Any, **options: Any) -> None:
        row = inspect(kernel.warmup(*args, grid=(programs,), **options, **launch.COMPILER))
        if "CHUNK" in options:
            T, N = options["T"], options["N"]
            slices = max(1, N // steps.SLICE.value) if kernel.__name__ == "backward" else 1
            count = instructions_per_tile(row["code"], slices)
            row["instructions_per_update"] = round(count / (T * N), 1)
        subject = "conv" if "WIDTH" in options else "scan"
        found.append({"kernel": f"{subject} {kernel.__name__}", **row})

    with mock.patch.multiple(launch, launch=compile_only, processors=lambda _: H100_PROCESSORS):
        for name in names:
            call(*CALLS[name])
            yield from ({"arch": arch, "call": name, **row} for row in found)
            found.clear()


@click.command()
@click.option("--arch", default=90, show_default=True, help="The compute capability, times ten.")
@click.argument("calls", nargs=-1, type=click.Choice(CALLS))
def main(arch: int, calls: tuple[str, ...]) -> None:
    """Compiles the kernels of the named calls, or of all."""
    for row in compile_all(arch, calls or CALLS):
        print(json.dumps({key: row[key] for key in row if key != "code"}), flush=True)


if __name__ == "__main__":
    main()
