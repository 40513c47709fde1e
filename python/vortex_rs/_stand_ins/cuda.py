"""Sends what a script asks of CUDA to the CPU.

Each of torch's functions that takes a device is wrapped. A torch function mode would need no
patching, but it slows every operator, and misses other threads and custom backward passes.
"""

import contextlib
import functools
import inspect
import os
import re
import sys
import sysconfig
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.utils import _device

from vortex_rs._stand_ins.imports import after_import

Function = Callable[..., Any]
_CPU = torch.device("cpu")


@functools.cache
def redirect() -> None:
    """Patches torch for the rest of the process."""
    _redirect_tensors()
    _imitate_device()
    _redirect_training()
    torch.cuda.CUDAGraph.__new__ = _refusal("CUDA graphs")  # type: ignore[method-assign]
    _replace(torch.cuda.graphs, "graph_pool_handle", _refusal("CUDA graphs"), torch.cuda)
    _replace(torch.cuda.graphs, "make_graphed_callables", _refusal("CUDA graphs"), torch.cuda)
    if not os.environ.get("TRITON_INTERPRET"):
        refuse = _refusal("Triton kernels")
        after_import(
            "triton.runtime.jit", lambda jit: setattr(jit.KernelInterface, "__getitem__", refuse)
        )


def _on_cpu(device: Any) -> Any:
    """Any other argument is returned as it is. torch takes an integer as a GPU's index."""
    kind = type(device)
    is_named = kind is str and device.partition(":")[0] == "cuda"
    is_cuda = is_named or kind is int or (kind is torch.device and device.type == "cuda")
    return _CPU if is_cuda else device


def _replace(owner: Any, name: str, new: Function, *others: Any) -> None:
    """Gives `new` the old function's place, also among the names that pickle looks up."""
    old = getattr(owner, name)
    new = functools.wraps(old)(new)
    is_class = isinstance(owner, type)
    new.__module__ = owner.__module__ if is_class else owner.__name__
    new.__qualname__ = f"{owner.__name__}.{name}" if is_class else name
    for each in (owner, *others):
        setattr(each, name, new)
    # TorchScript, in the releases that have it, knows torch's functions by their identity.
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(old)):
        builtins._register_builtin(new, operator)


def _with_device(function: Function, position: int = sys.maxsize) -> Function:
    """Redirects the keyword `device`, and the argument at `position`."""

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if len(args) > position:
            args = (*args[:position], _on_cpu(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return on_cpu


def _with_arguments(
    owner: Any, name: str, change: Callable[[dict[str, Any]], dict[str, Any]], *others: Any
) -> None:
    """`change` takes a call's arguments by name, and returns those that are to be replaced."""
    function = getattr(owner, name)
    signature = inspect.signature(function)

    def changed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update(change(call.arguments))
        return function(*call.args, **call.kwargs)

    _replace(owner, name, changed, *others)


def _takes_device(name: str, function: object) -> bool:
    """Whether this is a compiled function whose operator, or documented signature, has a device."""
    if name.startswith("_") or not (
        inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    ):
        return False
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{function.__name__}")
    signature = (function.__doc__ or "").strip().partition("\n\n")[0]
    return bool(re.search(r"\bdevice[=:]", signature)) or any(
        argument.name == "device" for schema in schemas for argument in schema.arguments
    )


def _redirect_tensors() -> None:
    # torch lists the factories at its first use of a default device, and must list the originals.
    _device._device_constructors()
    tensor, to, cast = torch.Tensor, torch.Tensor.to, torch.Tensor.type
    for owner in (torch, torch.fft, torch.nested, torch._C.TensorBase):
        target = tensor if owner is torch._C.TensorBase else owner
        for name, function in list(vars(owner).items()):
            if _takes_device(name, function):
                position = 1 if function is to else sys.maxsize
                _replace(target, name, _with_device(getattr(target, name), position))
    _replace(torch.nn.Module, "to", _with_device(torch.nn.Module.to, 1))
    _replace(_device.DeviceContext, "__init__", _with_device(_device.DeviceContext.__init__, 1))

    def cuda(x: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return to(x, _CPU, **options)

    def as_type(x: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return cast(
            x, dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype, *args, **kwargs
        )

    _replace(tensor, "cuda", cuda)
    _replace(tensor, "type", as_type)
    _replace(tensor, "pin_memory", lambda x, *_, **__: x)
    _replace(tensor, "record_stream", lambda *_: None)
    _replace(torch.UntypedStorage, "cuda", lambda storage, *_, **__: storage)
    for name in dir(torch.cuda):
        if name.endswith("Tensor") and hasattr(torch, name):
            setattr(torch.cuda, name, getattr(torch, name))
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, where: storage if _on_cpu(where) is _CPU else None
    )
    torch.Generator = _Generator  # type: ignore[misc]


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_on_cpu(device))


def _is_called_by_script() -> bool:
    """Whether the caller's caller is in the script's own files, and not in an installed library."""
    frame = sys._getframe(2)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in ("torch", "vortex_rs"):
        return False
    if package == (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]:
        return True
    file = frame.f_code.co_filename
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return not (is_installed or file.startswith(sysconfig.get_path("stdlib") + os.sep))


def _for_script(function: Function, answer: Any) -> Function:
    """A library that learnt of a GPU would call on its driver, so it gets torch's own answer."""
    return lambda *args, **kwargs: answer if _is_called_by_script() else function(*args, **kwargs)


class _Stream(contextlib.nullcontext[None]):
    """All work is done when its call returns, so there is never anything to wait for."""

    device = _CPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def query(self) -> bool:
        return True

    def synchronize(self, *other: Any) -> None:
        pass

    wait_stream = wait_event = synchronize

    def record_event(self, event: "_Event | None" = None) -> "_Event":
        event = event or _Event()
        event.record()
        return event


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.seconds: float | None = None

    query, synchronize, wait = _Stream.query, _Stream.synchronize, _Stream.synchronize

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        if self.seconds is None or end_event.seconds is None:
            raise RuntimeError("both events must be recorded before their elapsed_time is taken")
        return (end_event.seconds - self.seconds) * 1e3


def _imitate_device() -> None:
    """Makes `torch.cuda` behave as if it had one device, which is idle and has nothing on it."""
    cuda: Any = torch.cuda
    generator = torch.default_generator
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 0
    card = SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=memory, multi_processor_count=1
    )
    facts = {
        "is_available": True,
        "device_count": 1,
        "is_bf16_supported": True,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "mem_get_info": (memory, memory),
    }
    for name, answer in facts.items():
        _replace(cuda, name, _for_script(getattr(cuda, name), answer))
    results: dict[str, Any] = {"current_device": 0, "memory_summary": ""}
    results |= dict.fromkeys(["init", "synchronize", "empty_cache", "ipc_collect"])
    results |= dict.fromkeys(["set_device", "set_stream", "set_per_process_memory_fraction"])
    results |= dict.fromkeys(name for name in dir(cuda) if name.startswith("reset_"))
    results |= dict.fromkeys(["current_stream", "default_stream", "stream"], _Stream())
    for name, result in results.items():
        _replace(cuda, name, _constant(result))
    for name in ("range_push", "range_pop", "mark"):
        _replace(cuda.nvtx, name, _constant(None))
    for name in ("manual_seed", "manual_seed_all"):
        _replace(cuda, name, lambda seed: generator.manual_seed(int(seed)) and None)
    _replace(cuda, "initial_seed", lambda: generator.initial_seed())
    _replace(cuda, "get_rng_state", lambda device=None: generator.get_state())
    _replace(
        cuda,
        "set_rng_state",
        lambda new_state, device=None: generator.set_state(new_state) and None,
    )
    _replace(cuda, "get_rng_state_all", lambda: [generator.get_state()])
    _replace(cuda, "set_rng_state_all", lambda new_states: cuda.set_rng_state(new_states[0]))
    # A negative index makes the context do nothing.
    _replace(cuda.device, "__init__", lambda self, device: setattr(self, "idx", -1))
    cuda.Stream, cuda.Event = _Stream, _Event


def _constant(result: Any) -> Function:
    return lambda *args, **kwargs: result


def _redirect_training() -> None:
    def with_gloo(call: dict[str, Any]) -> dict[str, Any]:
        backend = "gloo" if "nccl" in str(call["backend"]).lower() else call["backend"]
        return {"backend": backend, "device_id": None}

    def is_cuda(name: Any) -> bool:
        return isinstance(name, str) and _on_cpu(name) is _CPU

    _with_arguments(
        torch.autocast,
        "__init__",
        lambda call: {"enabled": call["enabled"] and not is_cuda(call["device_type"])},
    )
    _with_arguments(
        torch.GradScaler,
        "__init__",
        lambda call: {"device": "cpu"} if is_cuda(call["device"]) else {},
    )
    if distributed.is_available():
        c10d, model = distributed.distributed_c10d, torch.nn.parallel.DistributedDataParallel
        _with_arguments(c10d, "init_process_group", with_gloo, distributed)
        _with_arguments(c10d, "new_group", with_gloo, distributed)
        _with_arguments(c10d, "barrier", lambda _: {"device_ids": None}, distributed)
        _with_arguments(model, "__init__", lambda _: {"device_ids": None, "output_device": None})


def _refusal(what: str) -> Function:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{what} need a GPU, and vortex-rs cannot run them on the CPU; "
            "turn off the script's option that uses them"
        )

    return refuse
