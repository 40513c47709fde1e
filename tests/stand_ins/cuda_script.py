"""What scripts ask of CUDA. `test_redirect.py` runs these tests under `vortex-rs run`."""

import io
import pickle
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn

X = torch.arange(4.0)


@pytest.mark.parametrize("device", ["cuda", "cuda:1", torch.device("cuda", 0), 0])
def test_moving_makes_no_copy(device):
    assert X.to(device) is X.to(device=device, non_blocking=True) is X.cuda(device) is X
    assert X.to(device, torch.float64).dtype == torch.float64
    assert nn.Linear(2, 2, device=device).to(device).cuda(device).weight.is_cpu
    assert nn.Linear(2, 2, device="meta").to_empty(device=device).weight.is_cpu


def test_other_devices_and_bad_ones_are_as_they_were():
    with torch.device("meta"):
        assert torch.ones(2).is_meta and X.to("meta").is_meta
    with pytest.raises(RuntimeError, match="cudaa"):
        X.to("cudaa")


@pytest.mark.parametrize(
    "call",
    [
        "torch.tensor([1]",
        "torch.as_tensor(X",
        "torch.asarray([1]",
        "torch.scalar_tensor(1",
        "torch.empty(2, pin_memory=True",
        "torch.arange(3",
        "torch.randperm(3",
        "torch.rand_like(X",
        "torch.normal(0, 1, (2,)",
        "torch.tril_indices(2, 2",
        "torch.hann_window(4",
        "torch.fft.rfftfreq(4",
        "torch.signal.windows.cosine(4",
        "torch.sparse_coo_tensor([[0]], [1.0], check_invariants=True",
        "X.new_tensor([1]",
        "X.new_full((2,), 1",
    ],
)
def test_every_factory(call):
    assert eval(f"{call}, device='cuda')").is_cpu


def test_a_default_device_and_the_old_tensor_types():
    with torch.device("cuda"):
        assert torch.ones(2).is_cpu
    torch.set_default_device("cuda")
    assert torch.ones(2).is_cpu
    torch.set_default_device(None)
    assert torch.cuda.LongTensor([1]).dtype == X.type("torch.cuda.LongTensor").dtype == torch.int64


def test_threads_and_custom_backward_passes():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * torch.tensor(2, device="cuda"))

    x = X.clone().requires_grad_()
    thread = threading.Thread(target=lambda: Double.apply(x.cuda()).sum().backward())
    thread.start()
    thread.join()
    assert x.grad.tolist() == [2] * 4


def test_checkpoints(tmp_path):
    with mock.patch("torch.serialization.location_tag", lambda _: "cuda:0"):
        torch.save(X, saved := io.BytesIO())
    assert b"cuda:0" in saved.getvalue()
    for where in (
        None,
        "cuda",
        torch.device("cuda:0"),
        {"cuda:0": "cuda:1"},
        lambda s, _: s.cuda(0),
    ):
        assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), map_location=where), X)
    save_file({"x": X}, tmp_path / "x")
    assert torch.equal(load_file(tmp_path / "x", device="cuda")["x"], X)


def test_random_numbers():
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed(3)
        draws.append(torch.rand(3, device="cuda"))
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert torch.equal(*draws) and torch.equal(draws[0], torch.rand(3, generator=generator))
    state, want = torch.cuda.get_rng_state_all(), torch.rand(3)
    torch.cuda.set_rng_state_all(state)
    assert torch.equal(torch.rand(3), want)


def test_one_idle_device():
    cuda = torch.cuda
    assert (cuda.is_available(), cuda.device_count(), cuda.current_device()) == (True, 1, 0)
    cuda.set_device(0)
    start, end, stream = cuda.Event(enable_timing=True), cuda.Event(True), cuda.Stream()
    start.record()
    with cuda.device(X.device), cuda.device_of(X), cuda.stream(stream):
        time.sleep(0.01)
        X.pin_memory().record_stream(stream)
    cuda.current_stream().wait_stream(stream)
    end.record()
    cuda.synchronize()
    assert start.elapsed_time(end) >= 10
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == cuda.memory_reserved(0) == 0
    assert cuda.get_device_name(0) == "CPU" and cuda.get_device_properties(0).total_memory > 1e8


def test_libraries_see_no_device():
    line = compile("torch.cuda.is_available(), torch.cuda.device_count()", torch.__file__, "eval")
    assert eval(line, {"torch": torch, "__name__": "library"}) == (False, 0)


def test_mixed_precision_trains_in_float32():
    layer = nn.Linear(4, 1).cuda()
    optimizer, before = torch.optim.SGD(layer.parameters(), 1.0), layer.weight.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        scaler = torch.amp.GradScaler("cuda")
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(X)
    scaler.scale(y.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert y.dtype == torch.float32 and scaler.state_dict()["scale"] > 1
    torch.testing.assert_close(layer.weight, before - X)
    with torch.autocast("cpu"):
        assert layer(X).dtype == torch.bfloat16


def test_distributed_training(tmp_path):
    options = {"rank": 0, "world_size": 1, "device_id": torch.device("cuda:0")}
    distributed.init_process_group("nccl", f"file://{tmp_path / 'store'}", **options)
    distributed.barrier(device_ids=[0])
    assert distributed.get_backend(distributed.new_group(backend="nccl")) == "gloo"
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda(), [0], output_device=0)
    model(X).sum().backward()
    assert torch.equal(model.module.weight.grad[0], X)
    distributed.destroy_process_group()


def scripted(x):
    return x.to(torch.float64) + torch.ones(4, device=x.device)


def test_wrapped_functions_pickle_script_and_compile():
    for function in (torch.zeros, torch.fft.fftfreq, torch.Tensor.to, torch.cuda.synchronize):
        assert pickle.loads(pickle.dumps(function)) is function
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(scripted)(X), X + 1)

    def on_gpu(x):
        ones = torch.ones(4, device="cuda") * torch.tensor([1.0], device="cuda")
        return x.cuda() + x.new_ones(4).to("cuda") + ones + torch.zeros_like(x)

    assert torch.equal(torch.compile(on_gpu, fullgraph=True)(X), X + 2)


def test_what_needs_a_gpu_says_so():
    with pytest.raises(RuntimeError, match="CUDA graphs need a GPU"):
        torch.cuda.CUDAGraph()


def test_a_triton_kernel_says_that_it_needs_a_gpu():
    triton = pytest.importorskip("triton")

    @triton.jit
    def kernel(x):
        pass

    with pytest.raises(RuntimeError, match="Triton kernels need a GPU"):
        kernel[(1,)](X)
