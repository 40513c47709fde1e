"""Exported programs hold the operators' names and schemas, so those never change."""

from pathlib import Path

import pytest
import torch

from tests.checks import assert_all_near, leaves
from vortex_rs.torch import VortexSSM, _ops
from vortex_rs.torch._ops.scan.cases import draw

SCAN = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state, Tensor? reset, Tensor? mask, "
    "bool delta_softplus, bool scale_input"
)
CONV = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? reset, "
    "Tensor? mask, bool silu"
)
SSD = (
    "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
    "Tensor? initial_state, Tensor? reset, Tensor? mask, bool dt_softplus, float dt_min, "
    "float dt_max"
)
DELTA = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? initial_state, "
    "Tensor? reset, Tensor? mask, float scale, bool normalize_qk"
)
DELTA_STEP = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) state, Tensor? g, Tensor? beta, float scale, "
    "bool normalize_qk"
)
NORM = "Tensor x, Tensor weight, Tensor? z, float eps, bool norm_before_gate"
SCAN_STEP = (
    "Tensor x, Tensor(a!) state, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? dt_bias, Tensor? state_batch_indices, bool dt_softplus"
)
CONV_STEP = (
    "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
    "Tensor? conv_state_indices, bool silu"
)
GRADS = "Tensor grad_y, Tensor? grad_final_state"
OLD_GRADS = "Tensor of_y, Tensor? of_state"


def tensors(count):
    return f"({', '.join(['Tensor'] * count)})"


# The parameters that follow `str backend`, and the outputs.
SCHEMAS = {
    "scan": (f"bool keep, {SCAN}", tensors(3)),
    "scan_grad": (f"Tensor checkpoints, {GRADS}, {SCAN}", tensors(9)),
    "scan_as_mamba": (f"bool keep, {SCAN}", tensors(3)),
    "scan_as_mamba_grad": (f"Tensor checkpoints, {GRADS}, {SCAN}", tensors(9)),
    "scan_backward": (f"Tensor checkpoints, {OLD_GRADS}, {SCAN}", "Tensor[]"),
    "scan_step": (SCAN_STEP, "Tensor"),
    "conv": (CONV, tensors(2)),
    "conv_grad": (f"{GRADS}, {CONV}", tensors(4)),
    "conv_backward": (f"{OLD_GRADS}, {CONV}", "Tensor[]"),
    "conv_step": (CONV_STEP, "Tensor"),
    "ssd": (f"bool keep, {SSD}", tensors(3)),
    "ssd_grad": (f"Tensor checkpoints, {GRADS}, {SSD}", tensors(9)),
    "ssd_step": (SCAN_STEP, "Tensor"),
    "delta_rule": (f"bool keep, {DELTA}", tensors(3)),
    "delta_rule_grad": (f"Tensor checkpoints, {GRADS}, {DELTA}", tensors(6)),
    "delta_step": (DELTA_STEP, "Tensor"),
    "norm": (NORM, tensors(2)),
    "norm_grad": (f"Tensor grad_y, Tensor? grad_scale, {NORM}", tensors(3)),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_is_as_released(name):
    parameters, outputs = SCHEMAS[name]
    schema = getattr(torch.ops.vortex_rs, name).default._schema
    assert str(schema) == f"vortex_rs::{name}(str backend, {parameters}) -> {outputs}"


def test_the_old_backward_operator_lists_the_gradients_of_the_given_inputs():
    ops = torch.ops.vortex_rs
    arguments = draw((2, 70, 4), 3, groups=2) | {"z": None}
    inputs, x = leaves(arguments), _ops.ScanInputs(**arguments)
    y, _, checkpoints = ops.scan("rust", True, *x)
    got = ops.scan_backward("rust", checkpoints, y.detach(), None, *x)
    want = torch.autograd.grad(y, inputs, y.detach())
    by_name = dict(zip((k for k in arguments if torch.is_tensor(arguments[k])), want, strict=True))
    expected = [by_name[name] for name in x._fields if name in by_name]
    assert len(got) == len(expected) and all(map(torch.equal, got, expected))


@pytest.mark.slow
def test_a_training_program_of_the_first_release():
    """It is `_export_forward_backward` of `layer(x).sin().sum()`, and returns that loss and then
    each parameter's gradient.
    """
    folder = Path(__file__).parents[1] / "fixtures" / "released" / "983bbde"
    program = torch.export.load(folder / "loss-and-gradients.pt2")
    assert "scan_backward" in str(program.graph) and "conv_backward" in str(program.graph)
    layer, x = VortexSSM(4, 3), torch.linspace(0, 99, 280).sin().view(1, 70, 4)
    layer.load_state_dict({k.removeprefix("layer."): v for k, v in program.state_dict.items()})
    loss = layer(x).sin().sum()
    # `module()` does not support a program that returns gradients.
    weights = [program.state_dict[name] for name in program.graph_signature.parameters]
    got = program.graph_module(*weights, x)
    assert_all_near(got, [loss, *torch.autograd.grad(loss, layer.parameters())])
