import torch

from vortex_rs.torch._ops.parity import LIMITS, compare, relative_error
from vortex_rs.torch._ops.scan.cases import SUBJECTS


def assert_near(got, want, limit=None):
    assert got.shape == want.shape
    assert relative_error(got, want) <= (limit or LIMITS[got.dtype])


def assert_parity(backend, arguments, **options):
    errors = compare(SUBJECTS["selective_scan"], backend.scan, arguments, backend.device, **options)
    assert {name: pair for name, pair in errors.items() if pair[0] > pair[1]} == {}


def leaves(arguments):
    """Makes every float tensor require a gradient, and gives those."""
    floats = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
    return [tensor.requires_grad_() for tensor in floats]


def results_and_gradients(scan, arguments):
    inputs = leaves(arguments)
    y, state = scan(**arguments)
    return [y, state, *torch.autograd.grad(y.sin().sum() + state.sin().sum(), inputs)]
