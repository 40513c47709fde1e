"""The parity checker rejects scans that are wrong in plausible ways."""

import functools
import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

import vortex_rs as vx
from vortex_rs.cli import main
from vortex_rs.testing import check_parity
from vortex_rs.torch import _backends, _parity, selective_scan, ssd_scan
from vortex_rs.torch._ops.framework import parity
from vortex_rs.torch._ops.scan import rust

SERIES = ("u", "delta", "B", "C", "z", "reset", "mask")


def changing(name, change):
    def scan(u, delta, A, B, C, **options):
        arguments = {"u": u, "delta": delta, "A": A, "B": B, "C": C} | options
        if name in arguments:
            arguments[name] = change(arguments[name])
        return selective_scan(**arguments)

    return scan


def in_chunks(size, carry):
    def scan(u, delta, A, B, C, initial_state=None, **options):
        arguments, ys, state = {"u": u, "delta": delta, "B": B, "C": C} | options, [], initial_state
        for t in range(0, u.shape[1], size):
            part = {k: x[:, t : t + size] if k in SERIES else x for k, x in arguments.items()}
            y, state = selective_scan(A=A, **part, initial_state=carry(state) if t else state)
            ys.append(y)
        return torch.cat(ys, 1), state

    return scan


def on_results(change):
    return lambda *args, **options: change(*selective_scan(*args, **options))


def skewed(tensor):
    """The same values, with a gradient that is 0.1% too large."""
    return tensor + 1e-3 * (tensor - tensor.detach())


def scribbles(u, *args, **options):
    results = selective_scan(u.clone(), *args, **options)
    u.data.zero_()
    return results


WRONG = {
    "no decay": changing("A", lambda A: A * 0),
    "decay 0.1% off": changing("A", lambda A: A * 1.001),
    "shifted B": changing("B", lambda B: B.roll(1, 1)),
    "groups reversed": changing("C", lambda C: C.flip(2) if C.ndim == 4 else C),
    "late reset": changing("reset", lambda reset: reset.roll(1, 1)),
    "always scaled": changing("scale_input", lambda _: True),
    "float16 delta": changing("delta", lambda delta: delta.half()),
    "strides ignored": changing(
        "z", lambda z: z.as_strided(z.shape, torch.empty(z.shape).stride())
    ),
    "16-bit state": in_chunks(8, lambda state: state.half().float()),
    "state lost between chunks": in_chunks(64, lambda state: None),
    "gradient lost between chunks": in_chunks(64, torch.Tensor.detach),
    "no gradient through the final state": on_results(lambda y, state: (y, state.detach())),
    "float32 y": on_results(lambda y, state: (y.float(), state)),
    "NaN": on_results(lambda y, state: (y * torch.nan, state)),
    "changes its input": scribbles,
    **{
        f"ignored {name}": changing(name, lambda _: None)
        for name in ("reset", "mask", "D", "z", "delta_bias", "initial_state")
    },
    **{
        f"wrong gradient of {name}": changing(name, skewed)
        for name in ("u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state")
    },
}


# The case that catches each wrong scan, where that is not "all options".
CAUGHT_BY = {
    "groups reversed": "groups",
    "late reset": "reset",
    "ignored reset": "reset",
    "ignored mask": "mask and reset",
    "always scaled": "unscaled input",
    "strides ignored": "strides",
    "float32 y": "float16",
}


def only_case(monkeypatch, name, case):
    """Leaves the checker with one case of one operator, which saves most of its time."""
    spec = _parity.specs()[name]
    cases = [(case, dict(spec.cases())[case])]
    monkeypatch.setattr(_parity, "specs", lambda: {name: replace(spec, cases=lambda: cases)})


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.slow
def test_wrong_scans_fail(name, monkeypatch):
    only_case(monkeypatch, "selective_scan", CAUGHT_BY.get(name, "all options"))
    report = check_parity(WRONG[name])
    assert not report.passed
    assert bool(report.exceptions) == (name in ("float32 y", "changes its input"))


@pytest.mark.slow
def test_the_same_wrappers_pass_when_they_change_nothing():
    assert check_parity(changing("A", lambda A: A)).passed
    assert check_parity(in_chunks(8, lambda state: state)).passed


def ssd_with(**changes):
    def scan(x, dt, A, B, C, **options):
        arguments = {"x": x, "dt": dt, "A": A, "B": B, "C": C} | options
        changed = {k: changes[k](value) for k, value in arguments.items() if k in changes}
        return ssd_scan(**arguments | changed)

    return scan


def ssd_with_running_sums(x, dt, A, B, C, dt_bias=None, dt_softplus=False, **options):
    """The usual chunked form, in which each step size is a difference of long sums."""
    dt = dt.float().nan_to_num() + (0 if dt_bias is None else dt_bias)
    sums = (torch.nn.functional.softplus(dt) if dt_softplus else dt).cumsum(1)
    return ssd_scan(x, sums.diff(dim=1, prepend=sums[:, :1] * 0), A, B, C, **options)


def ssd_in_halves(carry):
    def scan(x, dt, A, B, C, initial_state=None, **options):
        arguments, ys, state = {"x": x, "dt": dt, "B": B, "C": C} | options, [], initial_state
        for steps in (slice(64), slice(64, None)):
            part = {
                k: x[:, steps] if k in (*SERIES, "x", "dt") else x for k, x in arguments.items()
            }
            y, state = ssd_scan(A=A, **part, initial_state=carry(state) if ys else state)
            ys.append(y)
        return torch.cat(ys, 1), state

    return scan


# Each with a case that catches it.
WRONG_SSD = {
    "decay 0.1% off": (ssd_with(A=lambda A: A * 1.001), "all options"),
    "slow decays dropped": (ssd_with(A=lambda A: A * (A < -1e-4)), "long memory"),
    "quick decays capped": (ssd_with(A=lambda A: A.clamp(min=-20)), "short memory"),
    "running sums": (ssd_with_running_sums, "sudden steps"),
    "groups reversed": (ssd_with(C=lambda C: C.flip(2)), "groups"),
    "D by head alone": (ssd_with(D=lambda D: D if D.ndim == 1 else D[:, 0]), "D per channel"),
    "no upper limit": (ssd_with(dt_limit=lambda pair: (pair[0], torch.inf)), "dt_limit"),
    "no lower limit": (ssd_with(dt_limit=lambda pair: (0.0, pair[1])), "dt_limit"),
    "no default limit": (functools.partial(ssd_scan, dt_limit=(-9, torch.inf)), "bare"),
    "late reset": (ssd_with(reset=lambda reset: reset.roll(1, 1)), "reset"),
    "ignored mask": (ssd_with(mask=lambda _: None), "mask and reset"),
    "16-bit state": (ssd_in_halves(lambda state: state.half().float()), "all options"),
    "gradient lost between chunks": (ssd_in_halves(torch.Tensor.detach), "all options"),
    **{
        f"wrong gradient of {name}": (ssd_with(**{name: skewed}), "all options")
        for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
    },
}


@pytest.mark.parametrize("name", WRONG_SSD)
@pytest.mark.slow
def test_wrong_ssd_scans_fail(name):
    scan, case = WRONG_SSD[name]
    spec = _parity.specs()["ssd_scan"]
    errors = parity.compare(spec, scan, dict(spec.cases())[case])
    assert any(error > limit for error, limit in errors.values())


@pytest.mark.slow
def test_the_same_ssd_wrappers_pass_when_they_change_nothing():
    assert check_parity(ssd_with(), operator="ssd_scan").passed
    assert check_parity(ssd_in_halves(lambda state: state), operator="ssd_scan").passed
    assert not check_parity(ssd_with_running_sums, operator="ssd_scan").passed


@pytest.mark.slow
def test_a_scan_without_gradients():
    assert check_parity(vx.selective_scan, gradients=False).passed
    assert "gradients=False" in str(check_parity(vx.selective_scan))


@pytest.mark.slow
def test_the_command(monkeypatch):
    monkeypatch.setattr(_backends, "_INTERPRETED", False)
    result = CliRunner().invoke(main, ["parity", "--json"])
    backends = json.loads(result.stdout)["backends"]
    assert (result.exit_code, tuple(backends)) == (0, _backends.NAMES)
    assert list(backends["rust"]) == ["available", "reason", "passed", "operators"]
    operators = backends["rust"]["operators"]
    assert 0 < operators["selective_scan"]["errors"]["bare"]["y"] < 5e-5
    assert list(operators) == [
        "selective_scan",
        "scan_step",
        "conv",
        "conv_step",
        "ssd_scan",
        "ssd_step",
        "delta_rule",
        "delta_step",
        "norm",
    ]
    assert list(backends["chunked"]["operators"]) == ["ssd_scan", "delta_rule"]
    assert all(operator["passed"] and operator["errors"] for operator in operators.values())
    assert all(each["available"] or each["reason"] for each in backends.values())


def test_the_command_fails_with_a_wrong_kernel(monkeypatch):
    only_case(monkeypatch, "selective_scan", "bare")
    monkeypatch.setattr(_backends, "_INTERPRETED", False)
    monkeypatch.setattr(rust, "forward", lambda x, results, _: results.y.zero_())
    result = CliRunner().invoke(main, ["parity"])
    assert result.exit_code == 1
    assert "bare: y has error 1," in result.stdout
    report = json.loads(CliRunner().invoke(main, ["parity", "--json"]).stdout)
    assert not report["passed"] and not report["backends"]["rust"]["passed"]
    assert report["backends"]["reference"]["passed"]
