from collections.abc import Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from vortex_rs._core.threads import Threads
from vortex_rs.atlas._apply import Target
from vortex_rs.atlas._blocks.tokens import Problem
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._groups import Groups

# PyO3 lists every name that the extension adds, and stubtest compares that list with this one.
__all__ = [
    "CHUNK",
    "GENTLE_GROWTH",
    "MAX_GROWTH",
    "GroupSums",
    "Histogram",
    "JointFit",
    "Moments",
    "Predictor",
    "__version__",
    "accumulate",
    "accumulate_for_fit",
    "amd_family",
    "available_cpus",
    "available_isas",
    "conv_backward",
    "conv_forward",
    "conv_step",
    "delta_backward",
    "delta_forward",
    "delta_step",
    "delta_token",
    "design_matrix",
    "distinct",
    "explain_bus_errors",
    "extent",
    "isa",
    "mamba2_token",
    "mamba_token",
    "multiply",
    "norm_backward",
    "norm_forward",
    "norms",
    "regress_jointly",
    "scan_backward",
    "scan_forward",
    "scan_step",
    "solve_symmetric",
    "spread",
    "ssd_backward",
    "ssd_forward",
    "ssd_step",
]

_Doubles = NDArray[np.float64]
# A CPU tensor or a float array, of any strides. NumPy's bfloat16 is seen as uint16.
_Array = Any

__version__: str
CHUNK: int
GENTLE_GROWTH: float
MAX_GROWTH: float

def explain_bus_errors(line: bytes | None) -> None: ...
def isa() -> str: ...
def amd_family() -> int | None: ...
def available_isas() -> list[str]: ...
def available_cpus() -> int: ...

@final
class Moments:
    def __new__(cls, count: int, parts: Sequence[_Doubles]) -> Self: ...
    def __getnewargs__(self) -> tuple[int, list[_Doubles]]: ...
    @property
    def count(self) -> int: ...
    @property
    def x_mean(self) -> _Doubles: ...
    @property
    def x_squares(self) -> _Doubles: ...
    def intercept(self) -> tuple[int, float] | None: ...
    def without_design(self) -> Moments: ...
    def merged(self, other: Moments) -> Moments: ...
    def restandardised(self, first: int, degree: int, shift: float, scale: float) -> Moments: ...
    def regress(
        self, columns: Sequence[int], fourier: int, intercept: float, ridge: float
    ) -> tuple[_Doubles, _Doubles, int, str]: ...
    def residual_squares(self, constant: _Doubles, slopes: _Doubles) -> _Doubles: ...

@final
class GroupSums:
    def __new__(cls, dims: int, columns: int) -> Self: ...
    @staticmethod
    def from_rows(dims: int, groups: list[int], counts: list[int], rows: _Doubles) -> GroupSums: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def groups(self) -> NDArray[np.uintp]: ...
    @property
    def count(self) -> int: ...
    def write(self, rows: _Doubles) -> NDArray[np.uint64]: ...
    def add(
        self,
        x: _Array,
        design: Design,
        groups: NDArray[np.int64],
        rows: NDArray[np.uintp],
        threads: Threads,
    ) -> None: ...
    def merge(self, other: GroupSums, threads: Threads) -> None: ...

@final
class JointFit:
    intercept: _Doubles
    slopes: _Doubles
    rank: int
    factorization: str
    left: _Doubles
    left_by_effects: _Doubles
    noise_left: float

def regress_jointly(problem: Problem, table: _Doubles, threads: Threads) -> JointFit: ...
def design_matrix(design: Design, rows: int) -> _Doubles: ...
def accumulate(x: _Array, design: Design, rows: NDArray[np.uintp], threads: Threads) -> Moments: ...
def accumulate_for_fit(
    x: _Array,
    design: Design,
    rows: NDArray[np.uintp],
    threads: Threads,
    groups: Groups | None,
    counts_norms: bool,
) -> tuple[Moments, Histogram]: ...
def norms(x: _Array, rows: NDArray[np.uintp], out: _Doubles, threads: Threads) -> None: ...

@final
class Histogram:
    def __new__(cls, bins: Sequence[tuple[int, int]] = ...) -> Self: ...
    def __getnewargs__(self) -> tuple[list[tuple[int, int]]]: ...
    @staticmethod
    def of(norms: _Doubles) -> Histogram: ...
    def merged(self, other: Histogram) -> Histogram: ...
    @property
    def count(self) -> int: ...
    @property
    def median(self) -> float: ...
    def above(self, limit: float) -> tuple[_Doubles, _Doubles]: ...

@final
class Predictor:
    def __new__(
        cls, design: Design, constant: _Doubles, slopes: _Doubles, threads: Threads
    ) -> Self: ...
    def apply(
        self,
        x: _Array,
        design: Design,
        rows: NDArray[np.uintp],
        sign: float,
        target: Target,
    ) -> None: ...

def solve_symmetric(a: _Doubles, b: _Doubles) -> tuple[_Doubles, str]: ...

# `inputs`, `gradients` and `checkpoints` are read by attribute.
def scan_forward(
    inputs: object, y: _Array, final_state: _Array, checkpoints: object | None, threads: Threads
) -> None: ...
def scan_backward(
    inputs: object,
    checkpoints: object,
    grad_y: _Array,
    grad_final_state: _Array | None,
    gradients: object,
    threads: Threads,
) -> None: ...
def scan_step(inputs: object, y: _Array, threads: Threads) -> None: ...
def ssd_forward(
    inputs: object,
    y: _Array,
    final_state: _Array,
    checkpoints: _Array | None,
    interval: int,
    threads: Threads,
) -> None: ...
def ssd_backward(
    inputs: object,
    checkpoints: _Array,
    interval: int,
    grad_y: _Array,
    grad_final_state: _Array | None,
    gradients: object,
    threads: Threads,
) -> None: ...
def ssd_step(inputs: object, y: _Array, threads: Threads) -> None: ...
def delta_forward(
    inputs: object,
    y: _Array,
    final_state: _Array,
    checkpoints: _Array | None,
    interval: int,
    threads: Threads,
) -> None: ...
def delta_backward(
    inputs: object,
    checkpoints: _Array,
    interval: int,
    grad_y: _Array,
    grad_final_state: _Array | None,
    gradients: object,
    threads: Threads,
) -> None: ...
def delta_step(inputs: object, y: _Array, threads: Threads) -> None: ...
def multiply(
    left: _Array, right: _Array, bias: _Array | None, out: _Array, threads: Threads
) -> None: ...
def norm_forward(inputs: object, y: _Array, scale: _Array, threads: Threads) -> None: ...
def norm_backward(
    inputs: object, grad_y: _Array, grad_scale: _Array | None, gradients: object, threads: Threads
) -> None: ...
def conv_forward(inputs: object, y: _Array, final_state: _Array, threads: Threads) -> None: ...
def conv_backward(
    inputs: object,
    grad_y: _Array,
    grad_final_state: _Array | None,
    gradients: object,
    threads: Threads,
) -> None: ...
def conv_step(inputs: object, y: _Array, threads: Threads) -> None: ...
def mamba_token(token: object, layer: object, threads: Threads) -> bool: ...
def mamba2_token(token: object, layer: object, threads: Threads) -> bool: ...
def delta_token(token: object, layer: object, threads: Threads) -> bool: ...
def extent(values: NDArray[np.int64], rows: NDArray[np.uintp]) -> tuple[int, int]: ...
def distinct(
    values: NDArray[np.int64], rows: NDArray[np.uintp], extent: tuple[int, int]
) -> NDArray[np.int64]: ...
def spread(
    values: _Doubles, keys: NDArray[np.int64] | None, rows: NDArray[np.uintp]
) -> list[float]: ...
