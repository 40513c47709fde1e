from collections.abc import Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from vortex_rs._threads import Threads
from vortex_rs.atlas._apply import Target
from vortex_rs.atlas._blocks.tokens import Problem
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._groups import Groups

_Doubles = NDArray[np.float64]
# A CPU tensor or a float array, of any strides. NumPy's bfloat16 is seen as uint16.
_Array = Any

__version__: str
CHUNK: int

def isa() -> str: ...
def available_isas() -> list[str]: ...
def available_cpus() -> int: ...

@final
class Moments:
    def __new__(cls, count: int, parts: Sequence[_Doubles]) -> Self: ...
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
def accumulate(
    x: _Array,
    design: Design,
    rows: NDArray[np.uintp],
    threads: Threads,
    groups: Groups | None = None,
) -> Moments: ...
def norms(x: _Array, out: _Doubles, threads: Threads) -> None: ...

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
def token_step(inputs: Any, threads: Threads) -> bool: ...
def extent(values: NDArray[np.int64], rows: NDArray[np.uintp]) -> tuple[int, int]: ...
def spread(
    values: _Doubles, keys: NDArray[np.int64] | None, rows: NDArray[np.uintp]
) -> list[float]: ...
