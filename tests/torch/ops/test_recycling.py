"""Large results reuse freed memory, and never memory that is still in use."""

import collections
import sys

import pytest
import torch

from tests.checks import results_and_gradients
from vortex_rs.torch import selective_scan
from vortex_rs.torch._linear import linear
from vortex_rs.torch._ops.framework import recycling
from vortex_rs.torch._ops.scan.cases import draw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")
MB = 1 << 20


@pytest.fixture(autouse=True)
def _small_and_empty(monkeypatch):
    monkeypatch.setattr(recycling, "LARGE", 2 * MB)
    monkeypatch.setattr(recycling, "_waiting", collections.deque())


def new(size=3 * MB):
    return recycling.recycled(torch.empty(size, dtype=torch.uint8))


@pytest.mark.parametrize(
    "hold", [lambda x: x[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.detach]
)
def test_memory_is_reused_only_once_nothing_holds_it(hold):
    first = new()
    address, held = first.data_ptr(), hold(first)
    del first
    second = new()
    assert second.data_ptr() != address
    del held
    assert new().data_ptr() == address


def test_a_gradients_array_holds_its_memory():
    weight = torch.ones(1024, 768, requires_grad=True)
    first, second = (
        torch.autograd.grad(linear(torch.full((20, 768), value), weight).sum(), weight)[0]
        for value in (1.0, 2.0)
    )
    assert (first == 20).all() and (second == 40).all()
    del first
    assert len(recycling._waiting) == 1


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(recycling, "MOST_KEPT", 9 * MB)
    tensors = [new(), new(), new(), new(10 * MB)]
    tensors.clear()
    assert [len(block) for block in recycling._waiting] == [4 * MB] * 2


def test_results_do_not_depend_on_what_the_memory_held(monkeypatch):
    arguments = draw((1, 1024, 600), 2) | {"mask": torch.arange(1024)[None] % 5 > 0}
    dirty = [new().fill_(255) for _ in range(6)]
    addresses = {each.data_ptr() for each in dirty}
    del dirty
    got = results_and_gradients(selective_scan, arguments)
    assert len(addresses & {each.data_ptr() for each in got}) >= 3
    monkeypatch.setattr(recycling, "LARGE", 1 << 40)
    assert all(map(torch.equal, got, results_and_gradients(selective_scan, arguments)))


def test_a_result_keeps_its_layout_and_may_be_changed_in_place():
    like = torch.empty(2, 900, 700, dtype=torch.bfloat16).mT
    found = recycling.recycled(like)
    assert (found.dtype, found.shape, found.stride()) == (like.dtype, like.shape, like.stride())
    x = torch.ones(800, 4, requires_grad=True)
    linear(x, torch.ones(700, 4)).mul_(2).sum().backward()
    assert (x.grad == 1400).all()
