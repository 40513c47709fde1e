"""No tensor makes either job touch memory that is not there, or stay tied to it after a call."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vortex_rs as vx
from vortex_rs import _native, mamba
from vortex_rs._core import arrays, memory
from vortex_rs._core.threads import threads_for
from vortex_rs.torch import VortexSSM, _ops, selective_scan
from vortex_rs.torch._ops.conv import cases as conv_cases
from vortex_rs.torch._ops.scan import cases as scan_cases

SHAPE = (2, 5, 18)


def scan_arguments():
    flags = {"reset": torch.eye(2, 5).bool(), "mask": ~torch.eye(2, 5).bool()}
    return scan_cases.draw(SHAPE, 3, groups=2) | flags


def conv_arguments():
    return conv_cases.draw(SHAPE) | {name: scan_arguments()[name] for name in ("reset", "mask")}


def scan_step_arguments():
    return scan_cases.draw_step(n=3) | {"state_batch_indices": torch.tensor([2, -1, 0])}


def conv_step_arguments():
    integers = {name: torch.tensor([2, -1, 0]) for name in ("cache_seqlens", "conv_state_indices")}
    return conv_cases.draw_step() | integers


def rows():
    ids = torch.arange(10).view(2, 5) % 4
    per_row = {"token_ids": ids, "positions": ids + 1, "mask": ids < 3}
    return per_row | {"x": torch.randn(SHAPE), "covariates": torch.randn(2, 5, 1)}


def shaped(**shapes):
    return {name: -torch.rand(shape) for name, shape in shapes.items()}


def atlas():
    return vx.fit_atlas(**rows() | {"mask": None})


# Each public function, and arguments for it.
CALLS = {
    "numpy scan": (vx.selective_scan, scan_arguments),
    "scan": (selective_scan, scan_arguments),
    "reference": (lambda **x: selective_scan(**x, backend="reference"), scan_arguments),
    "layer": (
        lambda **x: VortexSSM(3, 2)(**x),
        lambda: shaped(x=(2, 5, 3), state=(2, 6, 2)) | {"mask": torch.eye(2, 5).bool()},
    ),
    "selective_scan_fn": (
        mamba.selective_scan_fn,
        lambda: shaped(u=(2, 4, 5), delta=(2, 4, 5), A=(4, 3), B=(4, 3), C=(2, 3, 5), D=(4,)),
    ),
    "selective_state_update": (mamba.selective_state_update, scan_step_arguments),
    "causal_conv1d_fn": (
        lambda **x: mamba.causal_conv1d_fn(**x, return_final_states=True),
        lambda: (
            shaped(x=(2, 4, 5), weight=(4, 3), initial_states=(2, 4, 2), final_states_out=(2, 4, 2))
            | {"seq_idx": torch.eye(2, 5).int()}
        ),
    ),
    "causal_conv1d_update": (
        mamba.causal_conv1d_update,
        lambda: (
            shaped(x=(3, 4), conv_state=(3, 4, 3), weight=(4, 3), bias=(4,))
            | {name: torch.arange(3) for name in ("cache_seqlens", "conv_state_indices")}
        ),
    ),
    "fit_atlas": (vx.fit_atlas, rows),
    "fitter": (
        lambda token_counts, **x: vx.AtlasFitter(token_counts=token_counts).update(**x),
        lambda: rows() | {"token_counts": torch.ones(4, dtype=torch.float64)},
    ),
    "transform": (lambda **x: atlas().transform(**x), lambda: rows() | shaped(out=SHAPE)),
    "to_torch": (
        lambda **x: atlas().to_torch()(**x),
        lambda: {name: rows()[name] for name in ("token_ids", "positions", "covariates")},
    ),
}
# Each operator, and arguments for it.
OPERATORS = {
    "scan": (_ops.SCAN, scan_arguments),
    "conv": (_ops.CONV, conv_arguments),
    "scan_step": (_ops.SCAN_STEP, scan_step_arguments),
    "conv_step": (_ops.CONV_STEP, conv_step_arguments),
}


def tensors_among(arguments):
    return [name for name, value in arguments.items() if torch.is_tensor(value)]


def at_an_offset(tensor):
    """As sharded training keeps a parameter: in the middle of one flat buffer."""
    return tensor.new_zeros(1024 + tensor.numel())[1024:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("is_freed", [True, False], ids=["freed", "one byte short"])
def test_missing_storage_is_refused_by_name(call, is_freed):
    function, draw = CALLS[call]
    for name in tensors_among(draw()):
        arguments = draw()
        arguments[name] = at_an_offset(arguments[name])
        storage = arguments[name].untyped_storage()
        storage.resize_(0 if is_freed else storage.nbytes() - 1)
        with pytest.raises(ValueError, match=f"^{name} cannot be read: .* freed or shrunk"):
            function(**arguments)


def test_a_freed_tensor_in_a_list():
    x = [torch.randn(5, 3), at_an_offset(torch.randn(5, 3))]
    assert vx.fit_atlas(x).n_rows == 10
    x[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^x cannot be read"):
        vx.fit_atlas(x)


def test_a_tensor_freed_before_the_backward_pass():
    arguments, grad_y = scan_arguments(), at_an_offset(torch.ones(SHAPE))
    y, _ = selective_scan(**arguments | {"u": arguments["u"].requires_grad_()})
    grad_y.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^grad_y cannot be read"):
        y.backward(grad_y, retain_graph=True)
    arguments["A"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^A cannot be read"):
        y.sum().backward()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_storage_can_be_freed_after_a_call(call):
    function, draw = CALLS[call]
    arguments = draw()
    arguments |= {name: at_an_offset(arguments[name]) for name in tensors_among(arguments)}
    result = function(**arguments)
    gc.collect()
    views = [each for each in gc.get_objects() if type(each) is arrays._Storage]
    storages = [arguments[name].untyped_storage() for name in tensors_among(arguments)]
    assert not any(view._storage is storage for view in views for storage in storages), result
    assert all(storage.resizable() for storage in storages)


def test_a_call_holds_the_storage_and_not_just_the_tensor():
    """The last input to be read gives the first new data, as another thread could."""
    x = _ops.ScanInputs(**scan_arguments())
    want, results, held = _ops.SCAN(x), _ops.SCAN.allocate(x), []
    x = x._replace(u=x.u.clone())

    class Meddling(_ops.ScanInputs):
        @property
        def scale_input(self):
            storage = weakref.ref(self.u.untyped_storage())
            self.u.data = torch.zeros(1)
            held.append(storage() is not None)
            return True

    _native.scan_forward(Meddling(*x), *results, None, threads_for(is_torch=True))
    assert held == [True]
    assert torch.equal(results.y, want.y)


@st.composite
def layouts(draw, tensor):
    """A tensor of this shape, at any offset and with any strides, and whether its memory is there.
    The rest of its storage is NaN, which shows in any result that it reaches.
    """
    strides = [
        draw(st.sampled_from([0, 1, 2, 7, stride, 3 * stride])) for stride in tensor.stride()
    ]
    offset = draw(st.integers(0, 40))
    count = offset + 1 + sum((n - 1) * by for n, by in zip(tensor.shape, strides, strict=True))
    places = torch.arange(count).as_strided(tensor.shape, strides, offset)
    flat = tensor.new_full((count + 3,), torch.nan if tensor.is_floating_point() else 1)
    flat[places] = tensor
    view = flat.as_strided(tensor.shape, strides, offset)
    values, needed = view.clone(memory_format=torch.contiguous_format), count * tensor.itemsize
    size = draw(st.sampled_from([needed, flat.nbytes]) | st.integers(0, needed))
    flat.untyped_storage().resize_(size)
    return view, values if size >= needed else None


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("route", ["direct", "torch.ops"])
@pytest.mark.slow
def test_any_layout_gives_the_same_bits_or_an_error(name, route):
    operator, draw = OPERATORS[name]

    def run(arguments):
        x = operator.inputs.type(**arguments)
        with torch.no_grad():
            if route == "direct":
                found = operator(x, "rust")
            else:
                found = operator.op(*("rust", False)[: 1 + (name == "scan")], *x)
        return (found, getattr(x, operator.states[0])) if "step" in name else found

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        strided, plain, refusals = draw(), draw(), []
        for key in data.draw(
            st.lists(st.sampled_from(tensors_among(plain)), unique=True, max_size=3)
        ):
            strided[key], plain[key] = view, values = data.draw(layouts(plain[key]))
            is_written = key in getattr(operator, "states", ())
            if values is None or (is_written and memory.overlaps_itself(view.shape, view.stride())):
                refusals.append(key)
        if refusals:
            with pytest.raises(ValueError, match=f"^({'|'.join(refusals)}) "):
                run(strided)
        else:
            assert all(map(torch.equal, run(strided), run(plain)))

    check()


@settings(max_examples=150)
@given(st.data())
@pytest.mark.slow
def test_any_layout_of_activations(data):
    view, values = data.draw(layouts(torch.linspace(0, 9, 180).sin().view(SHAPE)))
    if values is None:
        with pytest.raises(ValueError, match=r"^x cannot be read"):
            vx.fit_atlas(view)
    else:
        assert torch.equal(
            vx.fit_atlas(view).transform(view), vx.fit_atlas(values).transform(values)
        )


@pytest.mark.parametrize("name", OPERATORS)
def test_torch_ops_refuses_any_wrong_shape(name):
    operator, draw = OPERATORS[name]
    leading = ("rust", False)[: 1 + (name == "scan")]
    # Any size of these is right.
    free = {("state", 0), ("conv_state", 0), ("conv_state", 2)}
    free |= {("x", 1), ("weight", 1)} if name == "conv_step" else set()
    for key in tensors_among(draw()):
        tensor = draw()[key]
        longer = [torch.cat([tensor] * 5, i) for i in range(tensor.ndim) if (key, i) not in free]
        for wrong in [*longer, tensor[None], tensor.to(torch.int8)]:
            with pytest.raises((ValueError, TypeError)):
                operator.op(*leading, *operator.inputs.type(**draw() | {key: wrong}))


@pytest.mark.parametrize(
    ("claim", "value"),
    [
        ("shape", torch.Size([2, 5, 10**6])),
        ("stride", lambda _: (2**62, 2**62, 1)),
        ("storage_offset", lambda _: 2**63),
        ("untyped_storage", lambda _: torch.empty(10**6, device="meta").untyped_storage()),
    ],
)
def test_a_subclass_is_not_believed(claim, value):
    x = _ops.ScanInputs(**scan_arguments())
    liar = x.delta.as_subclass(type("Liar", (torch.Tensor,), {claim: value}))
    with pytest.raises((ValueError, TypeError), match=r"^delta cannot be read"):
        _native.scan_forward(
            x._replace(delta=liar), *_ops.SCAN.allocate(x), None, threads_for(True)
        )
    with pytest.raises(ValueError, match=r"^x cannot be read"):
        vx.fit_atlas(liar)


@pytest.mark.slow
def test_an_overlap_is_never_missed():
    for shape in itertools.product(range(4), repeat=3):
        indices = np.indices(shape).reshape(3, -1)
        for strides in itertools.product([-4, -1, 0, 1, 2, 3, 6, 12], repeat=3):
            starts = np.sort(strides @ indices)
            for itemsize in (1, 2):
                if (np.diff(starts) < itemsize).any():
                    assert memory.overlaps_itself(shape, strides, itemsize), (shape, strides)


def test_no_slice_or_transpose_counts_as_an_overlap():
    slices = [slice(None), slice(None, None, -1), slice(1, None, 2), slice(1), slice(0)]
    for index in itertools.product(slices, repeat=3):
        for order in itertools.permutations(range(3)):
            array = np.zeros((3, 4, 5), np.float32)[index].transpose(order)
            assert not memory.overlaps_itself(array.shape, array.strides, array.itemsize)
