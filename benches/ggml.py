"""ggml's `ssm_scan`, the kernel of llama.cpp, as a peer for both scans."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ggml
import torch
from torch import Tensor

from benches.harness import THREADS


@contextmanager
def ssm_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> Iterator[Callable[[], Tensor]]:
    """Gives a call that returns y. It has softplus but no D, and allocates its memory only once.

    The arguments are those of `ssd_scan`. For the selective scan each channel is a head of its own,
    and A is (heads, n).
    """
    batch, _, heads, head_dim = x.shape
    state = torch.zeros(batch, heads, head_dim, B.shape[3])
    tensors = [state, x, dt, A.view(heads, -1), B, C, torch.arange(batch, dtype=torch.int32)]
    size = 2 * sum(tensor.nbytes for tensor in tensors) + (64 << 20)
    context = ggml.ggml_init(ggml.ggml_init_params(size, None, False))
    backend = ggml.ggml_backend_cpu_init()
    ggml.ggml_backend_cpu_set_n_threads(backend, THREADS)

    def put(tensor: Tensor) -> Any:
        kind = ggml.GGML_TYPE_F32 if tensor.is_floating_point() else ggml.GGML_TYPE_I32
        copy = ggml.ggml_new_tensor_4d(context, kind, *(*tensor.shape[::-1], 1, 1, 1)[:4])
        dense = tensor.contiguous()
        ctypes.memmove(ggml.ggml_get_data(copy), dense.data_ptr(), dense.nbytes)
        return copy

    out, graph = ggml.ggml_ssm_scan(context, *map(put, tensors)), ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, out)
    values = (ctypes.c_float * x.numel()).from_address(ggml.ggml_get_data(out))
    y = torch.frombuffer(values, dtype=torch.float32).view(x.shape)

    def call() -> Tensor:
        ggml.ggml_backend_graph_compute(backend, graph)
        return y

    try:
        yield call
    finally:
        ggml.ggml_backend_free(backend)
        ggml.ggml_free(context)
