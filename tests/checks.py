"""Assertions and helpers that the tests of tensors share."""

import torch
from torch.utils._pytree import tree_leaves

from vortex_rs.torch._ops.framework.parity import LIMITS, compare, relative_error
from vortex_rs.torch._parity import specs


def assert_near(got, want, limit=None):
    assert got.shape == want.shape
    assert relative_error(got, want) <= (limit or LIMITS[got.dtype])


def assert_all_near(got, want):
    """For nested tuples, lists and dictionaries of tensors."""
    for pair in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert_near(*pair)


def assert_parity(backend, arguments, **options):
    _assert_within_limits("selective_scan", backend.scan, arguments, backend.device, **options)


def assert_ssd_parity(backend, arguments, scan=None, **options):
    _assert_within_limits("ssd_scan", scan or backend.ssd, arguments, backend.device, **options)


def assert_delta_parity(backend, arguments, **options):
    _assert_within_limits("delta_rule", backend.delta, arguments, backend.device, **options)


def _assert_within_limits(operator, *args, **options):
    errors = compare(specs()[operator], *args, **options)
    assert {name: pair for name, pair in errors.items() if pair[0] > pair[1]} == {}


def leaves(arguments):
    """Makes every float tensor require a gradient, and gives those."""
    floats = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
    return [tensor.requires_grad_() for tensor in floats]


def results_and_gradients(scan, arguments):
    inputs = leaves(arguments)
    y, state = scan(**arguments)
    return [y, state, *torch.autograd.grad(y.sin().sum() + state.sin().sum(), inputs)]


def scatter(tensor, random):
    """The same values, with permuted axes and gaps between elements."""
    order = random.sample(range(tensor.ndim), tensor.ndim)
    gaps = [random.choice([1, 1, 3]) for _ in order]
    room = tensor.new_zeros(
        [tensor.shape[axis] * gap + 1 for axis, gap in zip(order, gaps, strict=True)]
    )
    view = room[tuple(slice(1, None, gap) for gap in gaps)]
    return view.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)
