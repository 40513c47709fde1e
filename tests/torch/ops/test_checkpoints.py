"""What the scans save for their backward passes."""

import pytest
import torch

from tests.checks import assert_parity, leaves
from vortex_rs.torch import _ops, delta_rule, ssd_scan
from vortex_rs.torch._ops.delta import cases as delta_cases
from vortex_rs.torch._ops.framework.cases import with_padding
from vortex_rs.torch._ops.scan.cases import draw
from vortex_rs.torch._ops.ssd import cases as ssd_cases


def extra_bytes_saved(scan, arguments):
    inputs, saved = {tensor.data_ptr() for tensor in leaves(arguments)}, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        scan(**arguments)
    assert len(saved) > len(inputs)
    return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in inputs)


@pytest.mark.parametrize(("n", "length"), [(16, 128), (64, 128), (128, 128), (128, 131)])
def test_the_selective_scan_keeps_no_more_than_u(kernel, n, length):
    arguments = kernel.put(draw((1, length, 8), n))
    assert extra_bytes_saved(kernel.scan, arguments) <= arguments["u"].nbytes


@pytest.mark.parametrize(("n", "length"), [(16, 130), (128, 128), (128, 129), (130, 400)])
def test_mamba_2s_scan_keeps_no_more_than_x(n, length):
    arguments = ssd_cases.draw((1, length, 2, 8), n)
    assert extra_bytes_saved(ssd_scan, arguments) <= arguments["x"].nbytes


@pytest.mark.parametrize(("key_dim", "length"), [(16, 130), (128, 129), (130, 400)])
def test_the_delta_rule_keeps_no_more_than_twice_a_16_bit_v(key_dim, length):
    arguments = delta_cases.draw((1, length, 2, 8), key_dim, dtype=torch.bfloat16)
    assert 0 < extra_bytes_saved(delta_rule, arguments) <= 2 * arguments["v"].nbytes


@pytest.mark.parametrize(("length", "count"), [(65, 1), (128, 1), (129, 2)])
@pytest.mark.parametrize("kernel", ["rust"], indirect=True)
def test_the_cpu_keeps_only_the_checkpoints_that_it_reads(kernel, length, count):
    arguments = draw((2, length, 5), 3)
    assert extra_bytes_saved(kernel.scan, arguments) == count * arguments["initial_state"].nbytes
    assert_parity(kernel, arguments)


@pytest.mark.parametrize(("n", "length"), [(65, 128), (65, 300), (130, 193), (200, 70)])
@pytest.mark.parametrize("kernel", ["rust"], indirect=True)
def test_gradients_where_checkpoints_are_several_chunks_apart(kernel, n, length):
    arguments, generator = draw((2, length, 19), n), torch.Generator().manual_seed(0)
    reset, mask = torch.rand(2, 2, length, generator=generator)
    arguments = with_padding(_ops.SCAN, arguments, mask=mask < 0.9) | {"reset": reset < 0.004}
    assert_parity(kernel, arguments)
