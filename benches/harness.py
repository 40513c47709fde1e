"""Side-by-side timing, and the rows of the results table."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

THREADS = 2
Call = Callable[[], object]


@dataclass(frozen=True)
class Result:
    work: str
    ratio: float
    # What the ratio is of, such as "4.1 ms / 9.2 ms".
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and self.ratio < self.at_least
        return not too_low and not (self.at_most is not None and self.ratio > self.at_most)

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}"
        return "" if self.at_most is None else f"≤ {self.at_most:.3g}"

    def row(self) -> str:
        verdict = "" if not self.target else "yes" if self.met else "**no**"
        return f"| {self.work} | {self.ratio:.3g} | {self.target} | {verdict} | {self.detail} |"


HEADER = "| ratio | measured | target | met | from |\n|---|---|---|---|---|"


def _detail(top: float, bottom: float, unit: str) -> str:
    figures = (f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" for value in (top, bottom))
    return f"{' / '.join(figures)} {unit}"


def times(work: str, top: float, bottom: float, **target: float | None) -> Result:
    return Result(work, top / bottom, _detail(top * 1e3, bottom * 1e3, "ms"), **target)


def sizes(work: str, top: float, bottom: float, **target: float) -> Result:
    return Result(work, top / bottom, _detail(top / 1e6, bottom / 1e6, "MB"), **target)


def race(
    calls: dict[str, Call],
    rounds: int = 5,
    burst: float = 0.15,
    before: dict[str, Call] | None = None,
) -> dict[str, float]:
    """Seconds per call: the median over `rounds` of the best in a burst of `burst` seconds.

    Contenders take turns, so that a noisy spell slows all of them. `before` has, for some of them,
    something to run untimed ahead of each call.
    """
    bests: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            took: list[float] = []
            end = time.perf_counter() + burst
            # A virtual machine hands idle memory back to its host, which slows a first call.
            while time.perf_counter() < end or (len(took) == 1 and took[0] < 10 * burst):
                if before and name in before:
                    before[name]()
                start = time.perf_counter()
                call()
                took.append(time.perf_counter() - start)
            bests[name].append(min(took))
    return {name: statistics.median(values) for name, values in bests.items()}


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    before = os.environ.get("VORTEX_RS_ISA", "")
    os.environ["VORTEX_RS_ISA"] = name
    try:
        yield
    finally:
        os.environ["VORTEX_RS_ISA"] = before


def status_bytes(field: str, process: int | str = "self") -> int:
    """A memory figure from Linux's /proc, or 0 if the process has ended."""
    for line in Path(f"/proc/{process}/status").read_text().splitlines():
        if line.startswith(field + ":"):
            return int(line.split()[1]) * 1024
    return 0


def private_memory(*words: object) -> int:
    """The peak anonymous memory of a `vortex-rs` command and its workers, sampled every 5 ms."""
    import psutil

    command = [sys.executable, "-m", "vortex_rs", *map(str, words)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(OSError, psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(status_bytes("RssAnon", each.pid) for each in family))
        time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def extra_memory(call: Call) -> int:
    """How far `call` raises the peak resident memory, after freed memory has been given back."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before


def kept_for_backward(call: Call, besides: Iterable[Any]) -> int:
    """The bytes that autograd saves during `call`, apart from the storage of these tensors."""
    import torch

    known, sizes = {tensor.untyped_storage().data_ptr() for tensor in besides}, {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call()
    return sum(size for address, size in sizes.items() if address not in known)
