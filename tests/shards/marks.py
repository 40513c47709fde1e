import pytest


def slow(*values):
    """A case of a parametrized test that `make quick` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    return [case if case in quick else slow(case) for case in cases]
