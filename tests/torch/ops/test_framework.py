"""The parts of the operator framework that no real operator reaches."""

from types import SimpleNamespace
from typing import Annotated, NamedTuple

import pytest
import torch
from torch import Tensor, func

from tests.checks import assert_near
from vortex_rs.torch import _ops
from vortex_rs.torch._ops.framework import compile_cache
from vortex_rs.torch._ops.framework.operator import Operator
from vortex_rs.torch._ops.scan import cases, rust


class Single(NamedTuple):
    values: Annotated[Tensor, "items"]


def test_an_operator_with_one_input_and_one_result():
    """torch returns a single output bare, where it returns several in a tuple."""
    sine = Operator(
        "toy_sine",
        Single,
        Single,
        allocate=lambda x: Single(torch.empty_like(x.values)),
        check=lambda sizes: None,
        plain={},
        kernels=("rust",),
        vmap_folds=("items",),
    )
    sine.kernels = lambda backend: SimpleNamespace(
        forward=lambda x, results, _: results.values.copy_(x.values.sin()),
        backward=lambda x, _, grad, found: found.values.copy_(grad.values * x.values.cos()),
    )

    def total(values):
        return sine(Single(values)).values.sum()

    x = torch.linspace(0, 3, 6).view(2, 3).requires_grad_()
    assert_near(torch.autograd.grad(total(x[0]) + total(x[1]), x)[0], x.cos())
    assert_near(torch.vmap(func.grad(total))(x), x.cos())


@pytest.mark.slow
def test_code_that_was_cached_for_another_version_is_not_reused(monkeypatch):
    from torch._dynamo.utils import counters

    x = _ops.ScanInputs(**cases.draw((1, 130, 6), 3, groups=1))
    x.u.requires_grad_()

    def is_cache_hit():
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(lambda *x: _ops.SCAN(_ops.ScanInputs(*x)).y, fullgraph=True)
        got, want = (torch.autograd.grad(y.sum(), x.u) for y in (compiled(*x), _ops.SCAN(x).y))
        assert torch.equal(*got, *want)
        return counters["aot_autograd"]["autograd_cache_hit"] > 0

    with monkeypatch.context() as other_version:
        other_version.setattr(compile_cache, "source_digest", lambda: "another version")
        other_version.setattr(rust, "count_checkpoints", lambda length, n: 3)
        assert [is_cache_hit(), is_cache_hit()] == [False, True]
    assert not is_cache_hit()
