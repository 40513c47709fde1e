"""Checks a backend, or your own scan, against the definition in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vortex_rs._core.extras import needs

with needs("torch"):
    import torch

    from vortex_rs.torch import _parity

__all__ = ["ParityReport", "check_parity"]


@dataclass(frozen=True)
class ParityReport:
    """The result of `check_parity`. Printing it gives a table.

    Attributes:
        errors: `errors[case][tensor]` is max|error| / max|reference| in the worst channel, or for
            `ssd_scan` and `delta_rule` the worst head. A tensor that lacks a batch axis or a
            channel axis, such as the gradient of A or B, is measured as a whole.
        limits: The largest errors that pass, arranged like `errors`.
        exceptions: The message for each case that raised, or broke a rule such as a result's dtype.
    """

    errors: dict[str, dict[str, float]]
    limits: dict[str, dict[str, float]]
    exceptions: dict[str, str]

    @property
    def failures(self) -> list[str]:
        """One line for each exception, and for each error over its limit."""
        return [f"{case}: {message}" for case, message in self.exceptions.items()] + [
            f"{case}: {tensor} has error {error:.2g}, over the limit of {limit:g}"
            for case, errors in self.errors.items()
            for tensor, error in errors.items()
            if error > (limit := self.limits[case][tensor])
        ]

    @property
    def passed(self) -> bool:
        """Whether there are no failures."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{'case':16}{'nearest to its limit':22}{'error':>9}{'limit':>9}"]
        for case, errors in self.errors.items():
            limits = self.limits[case]
            _, tensor = max((errors[name] / limits[name], name) for name in errors)
            lines.append(f"{case:16}{tensor:22}{errors[tensor]:9.1e}{limits[tensor]:9.1e}")
        return "\n".join([*lines, *self.failures, "passed" if self.passed else "FAILED"])


def check_parity(
    scan: str | Callable[..., Any],
    *,
    operator: str = "selective_scan",
    device: torch.device | str | None = None,
    gradients: bool = True,
) -> ParityReport:
    """Compares every result and every gradient with the reference, on seeded cases.

    The cases have 2 sequences of 131 steps, or near that. They cover every option, groups, strides,
    float16 and bfloat16.

    Args:
        scan: A backend's name, or a callable with the operator's arguments and results. It is
            not passed `backend`.
        operator: The name of a function in `vortex_rs.torch`: "selective_scan", "ssd_scan" or
            "delta_rule".
        device: Where to put the inputs: by default a backend's own device, else the CPU.
        gradients: False for a scan with no backward pass.

    Raises:
        ValueError: If the named backend cannot run here.
    """
    specs = {name: spec for name, spec in _parity.specs().items() if spec.public_function}
    if operator not in list(specs):
        raise ValueError(f"operator is {operator!r}; expected {' or '.join(map(repr, specs))}")
    if not isinstance(scan, str) and not callable(scan):
        raise TypeError(f"scan is a {type(scan).__name__}; expected a backend's name or a callable")
    return ParityReport(*_parity.measure(specs[operator], scan, device, gradients))
