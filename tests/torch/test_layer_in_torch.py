"""`VortexSSM` under the compiler, export, autocast, checkpointing and `torch.func`."""

import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.checks import assert_near, assert_parity, leaves
from vortex_rs.torch import SSMState, VortexSSM, _ops, selective_scan
from vortex_rs.torch._ops.framework.cases import with_padding
from vortex_rs.torch._ops.scan.cases import draw


def output_and_gradients(model, layer, x):
    y = model(x.requires_grad_())
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]


def assert_same_as_eager(model, layer, x):
    pairs = zip(*(output_and_gradients(each, layer, x) for each in (model, layer)), strict=True)
    for pair in pairs:
        assert_near(*pair)


@pytest.mark.parametrize("options", [False, True])
def test_opcheck(kernel, options):
    x = kernel.put(draw((2, 5, 4), 3, groups=2))
    leaves(x)
    flags = kernel.put(torch.arange(10).reshape(2, 5) % 3 > 0)
    optional = [x["D"], x["z"], x["delta_bias"], x["initial_state"], ~flags, flags]
    optional = optional if options else [None] * 6
    required = [x[name] for name in ("u", "delta", "A", "B", "C")]
    torch.library.opcheck(_ops.SCAN.op, (kernel.name, True, *required, *optional, True, options))
    taps = kernel.put(torch.ones(4, 4)).requires_grad_()
    torch.library.opcheck(_ops.CONV.op, (kernel.name, x["u"], taps, *optional[2:], options))


def test_one_compilation_serves_every_length(kernel):
    torch.compiler.reset()
    layer = kernel.layer(6, 3)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    # Inductor itself specialises the matrix products of a shorter input.
    assert_same_as_eager(compiled, layer, kernel.put(torch.randn(2, 40, 6)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, layer, kernel.put(torch.randn(2, 70, 6)))


def test_the_function_and_step_compile(kernel):
    torch.compiler.reset()
    arguments, layer = kernel.put(draw((2, 5, 4), 3)), kernel.layer(6, 3)
    scan = torch.compile(selective_scan, fullgraph=True, backend="aot_eager")
    assert_near(scan(**arguments, backend=kernel.name)[0], kernel.scan(**arguments)[0])
    x, step = (
        kernel.put(torch.randn(2, 6)),
        torch.compile(layer.step, fullgraph=True, backend="aot_eager"),
    )
    with torch.no_grad():
        state = layer.step(x)[1]
        assert_near(step(x, state)[0], layer.step(x, state)[0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_export_runs_and_trains_at_other_lengths(kernel, mode):
    layer, length = kernel.layer(6, 3), torch.export.Dim("length")
    with mode():
        example = (kernel.put(torch.randn(2, 9, 6)),)
        program = torch.export.export(layer, example, dynamic_shapes=({1: length},))
    assert_same_as_eager(program.module(), layer, kernel.put(torch.randn(2, 70, 6)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    layer, x = backend.layer(6, 3), backend.put(torch.randn(2, 9, 6)).requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    _, *want = output_and_gradients(layer, layer, x)
    for tensor, grad in zip([x, *layer.parameters()], want, strict=True):
        assert_near(tensor.grad, grad)


def test_autocast_keeps_a_float32_state(backend):
    layer, x = backend.layer(6, 3), backend.put(torch.randn(2, 9, 6))
    with torch.autocast(backend.device, torch.bfloat16):
        y, state = layer(x, return_state=True)
    assert (y.dtype, state.scan.dtype) == (torch.bfloat16, torch.float32)
    assert_near(y, layer(x), 0.1)
    y.sum().backward()
    assert layer.A_log.grad.dtype == torch.float32


def test_the_meta_device(backend):
    layer = VortexSSM(4096, device="meta", backend=backend.name)
    y, state = layer(torch.empty(2, 5, 4096, device="meta"), return_state=True)
    y.sum().backward()
    assert (y.shape, state.shape, layer.D.grad.shape) == ((2, 5, 4096), (2, 8192, 16), (8192,))


@pytest.mark.parametrize(("n", "length"), [(16, 128), (64, 128), (128, 128), (128, 131)])
def test_no_more_than_u_is_kept_for_backward(kernel, n, length):
    arguments, saved = kernel.put(draw((1, length, 8), n)), []
    inputs = {tensor.data_ptr() for tensor in leaves(arguments)}
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        kernel.scan(**arguments)
    extra = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in inputs)
    assert len(saved) > len(inputs)
    assert extra <= arguments["u"].nbytes


@pytest.mark.parametrize(("n", "length"), [(65, 128), (65, 300), (130, 193), (200, 70)])
@pytest.mark.parametrize("kernel", ["rust"], indirect=True)
def test_gradients_where_checkpoints_are_several_chunks_apart(kernel, n, length):
    arguments, generator = draw((2, length, 19), n), torch.Generator().manual_seed(0)
    reset, mask = torch.rand(2, 2, length, generator=generator)
    arguments = with_padding(_ops.SCAN, arguments, mask=mask < 0.9) | {"reset": reset < 0.004}
    assert_parity(kernel, arguments)


def test_devices_must_agree():
    arguments = draw((1, 4, 2), 2)
    with pytest.raises(ValueError, match="D is on device meta, but u is on cpu"):
        selective_scan(**arguments | {"D": arguments["D"].to("meta")})


def scan_in_worker(batch):
    import vortex_rs as vx

    vx.set_num_threads(2)
    return selective_scan(**batch[0])[1]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_forked_loader_workers():
    arguments = draw((1, 200, 512))
    want = scan_in_worker([arguments])
    loader = torch.utils.data.DataLoader(
        [arguments] * 2,
        num_workers=2,
        collate_fn=scan_in_worker,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert [torch.equal(state, want) for state in loader] == [True, True]


def test_an_export_with_its_state_saves_loads_and_streams(kernel, tmp_path):
    layer, x = kernel.layer(6, 3), kernel.put(torch.randn(2, 12, 6))
    with torch.no_grad():
        want, (first, state) = layer(x), layer(x[:, :4], return_state=True)
    program = torch.export.export(layer, (x[:, 4:8].clone(), state, True))
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded, ys = torch.export.load(tmp_path / "layer.pt2").module(), [first]
    for part in x[:, 4:].split(4, 1):
        y, state = loaded(part, state, True)
        ys.append(y)
    assert isinstance(state, SSMState)
    assert_near(torch.cat(ys, 1), want)
