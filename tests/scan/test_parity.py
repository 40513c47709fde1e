"""The checker has teeth: it rejects scans that are wrong in plausible ways."""

import json

import pytest
import torch
from click.testing import CliRunner

import vortex_rs as vx
from vortex_rs.cli import main
from vortex_rs.testing import check_parity
from vortex_rs.torch import _backends, selective_scan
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


@pytest.mark.parametrize("name", WRONG)
def test_wrong_scans_fail(name):
    report = check_parity(WRONG[name])
    assert not report.passed
    assert bool(report.exceptions) == (name in ("float32 y", "changes its input"))


def test_the_same_wrappers_pass_when_they_change_nothing():
    assert check_parity(changing("A", lambda A: A)).passed
    assert check_parity(in_chunks(8, lambda state: state)).passed


def test_a_scan_without_gradients():
    assert check_parity(vx.selective_scan, gradients=False).passed
    assert "gradients=False" in str(check_parity(vx.selective_scan))


def test_the_command(monkeypatch):
    monkeypatch.setattr(_backends, "_INTERPRETED", False)
    result = CliRunner().invoke(main, ["parity", "--json"])
    backends = json.loads(result.stdout)["backends"]
    assert (result.exit_code, tuple(backends)) == (0, _backends.NAMES)
    assert 0 < backends["rust"]["errors"]["bare"]["y"] < 5e-5
    operators = backends["rust"]["operators"]
    assert list(operators) == ["selective_scan", "scan_step", "conv", "conv_step"]
    assert all(operator["passed"] and operator["errors"] for operator in operators.values())
    assert all(each["available"] or each["reason"] for each in backends.values())
    monkeypatch.setattr(rust, "forward", lambda x, results, _: results.y.zero_())
    result = CliRunner().invoke(main, ["parity"])
    assert result.exit_code == 1
    assert "bare: y has error 1," in result.stdout
