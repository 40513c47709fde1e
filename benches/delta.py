"""The gated delta rule at the sizes of Qwen3.5-0.8B, against onnxruntime, transformers and peak."""

from collections.abc import Iterator
from functools import partial

import onnxruntime
import torch
from onnx import TensorProto, helper
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from benches.harness import THREADS, Call, Result, kept_for_backward, race, sizes, times
from benches.limits import MULTIPLY_ADDS, multiply_adds
from vortex_rs.torch import delta_rule

BATCH, LENGTH, HEADS, DIM = SHAPE = (1, 2048, 16, 128)
Series = dict[str, torch.Tensor]


def inputs(by_channel: bool) -> Series:
    """q and k have length 1 already, since onnxruntime does not normalise them."""
    torch.manual_seed(0)
    q, k = torch.nn.functional.normalize(torch.randn(2, *SHAPE), dim=-1)
    g = -torch.rand(SHAPE if by_channel else SHAPE[:3]) * torch.logspace(-2, 1, HEADS).view(
        -1, *[1] * by_channel
    )
    return {"q": q, "k": k, "v": torch.randn(SHAPE), "g": g, "beta": torch.rand(SHAPE[:3])}


def ours(x: Series) -> torch.Tensor:
    return delta_rule(*x.values(), normalize_qk=True)[0]


def linear_attention(x: Series) -> Call:
    """onnxruntime's `com.microsoft::LinearAttention`."""
    arrays = {name: tensor.flatten(2).numpy() for name, tensor in x.items()}
    node = helper.make_node(
        "LinearAttention",
        ["q", "k", "v", "", "g", "beta"],
        ["y", "state"],
        domain="com.microsoft",
        q_num_heads=HEADS,
        kv_num_heads=HEADS,
        update_rule="gated_delta",
    )
    declare = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    given = [declare(name, shape=array.shape) for name, array in arrays.items()]
    graph = helper.make_graph([node], "rule", given, [declare(x, shape=None) for x in node.output])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Threads that spin after a call would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: torch.from_numpy(session.run(None, arrays)[0]).view(SHAPE)


def compare(by_channel: bool) -> Iterator[Result]:
    x, name = inputs(by_channel), f"`delta_rule`, decay by {'channel' if by_channel else 'head'}"
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in x.items()}
    grad_y, onnx = torch.randn(SHAPE), linear_attention(x)
    stock = chunk_kimi_delta_attention if by_channel else torch_chunk_gated_delta_rule
    calls: dict[str, Call] = {
        "forward": lambda: ours(x),
        "both": lambda: torch.autograd.grad(ours(leaves), list(leaves.values()), grad_y),
        "onnxruntime": onnx,
        "peak": multiply_adds,
    }
    torch.testing.assert_close(onnx(), ours(x), rtol=1e-3, atol=1e-5)
    took = race(calls, rounds=9, burst=0.3)
    slow = race({"stock": lambda: stock(*x.values(), use_qk_l2norm_in_kernel=True)}, rounds=1)

    forward, peak = took["forward"], took["peak"] * 3 * x["v"].numel() * DIM / MULTIPLY_ADDS
    yield times(f"{name}: forward / three multiply-adds per update", forward, peak, at_most=2.2)
    yield times("onnxruntime / forward", took["onnxruntime"], forward, at_least=2)
    yield times("transformers / forward", slow["stock"], forward)
    yield times("forward and backward / forward", took["both"], forward, at_most=4.5)
    kept = kept_for_backward(lambda: ours(leaves), leaves.values())
    yield sizes("memory kept for backward / v", kept, x["v"].nbytes, at_most=2)


def run() -> Iterator[Result]:
    for by_channel in (False, True):
        yield from compare(by_channel)
