"""Checks of scalar arguments."""

import math
from numbers import Integral, Real


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    number = int(value)
    if number < low:
        raise ValueError(f"{name} is {number}; expected at least {low}")
    if high is not None and number > high:
        raise ValueError(f"{name} is {number}; the limit is {high:,}")
    return number


def finite(name: str, value: object, low: float = -math.inf, *, above: bool = False) -> float:
    """`value` as a float that is at least `low`, or strictly `above` it."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} is {number}; expected a finite number")
    if number < low or (above and number == low):
        raise ValueError(f"{name} is {number}; expected {'over' if above else 'at least'} {low:g}")
    return number
