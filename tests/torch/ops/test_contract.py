"""What every operator promises, on every backend that it declares.

The tests are built from each operator's declaration and `ParitySpec`, so a new operator is covered
as soon as it is in the index. Shapes are tiny, because Triton's interpreter and Inductor are slow.
"""

import dataclasses
import functools
import random

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import vortex_rs as vx
from tests.backends import needs_eager_fallback, slow_unless_default, variant_names
from tests.checks import assert_all_near, leaves, scatter
from tests.torch.ops.toy.cases import SPECS as TOYS
from vortex_rs.testing import ParityReport
from vortex_rs.torch import _backends, _ops, _parity
from vortex_rs.torch._ops.framework.fields import BOOLS

SPECS = _parity.specs() | TOYS
# The selective scan's kernels again, with y in another layout.
LAYOUTS = {
    "scan_as_mamba": dataclasses.replace(
        SPECS["selective_scan"], operator=_ops.SCAN_AS_MAMBA, public_function=None
    )
}
SAMPLES = 3


def each(*conditions, specs=SPECS):
    """Runs a test for each pair of a spec and one of its backends that meets the conditions."""
    pairs = [
        pytest.param(spec, backend, id=f"{name}-{backend}")
        for name, spec in specs.items()
        for backend in spec.operator.backends
        if all(condition(spec, backend) for condition in conditions)
    ]
    return pytest.mark.parametrize(("spec", "backend"), pairs, indirect=["backend"])


def is_fast(spec, backend):
    return backend != "reference"


def is_kernel(spec, backend):
    return backend not in spec.operator.plain


def is_plain(spec, backend):
    return backend in spec.operator.plain


def is_differentiable(spec, backend):
    return spec.has_gradients


def is_step(spec, backend):
    return not spec.has_gradients


def has_slots(spec, backend):
    return spec.slot_indices is not None


def example(spec, backend, length=None, **sizes):
    """The spec's example, on the backend's device."""
    if length is not None and spec.time_axis is not None:
        sizes[spec.time_axis] = length
        if backend.interpreted:
            # The interpreter's time grows with both sizes, so a longer input has one sequence.
            sizes[spec.batch_axis] = 1
    return backend.put(spec.example(**sizes))


def past_a_checkpoint(spec, chunks=1):
    """A length at which the operator saves checkpoints, if it has any."""
    return 64 * chunks + 2 if getattr(spec.operator, "checkpoint_axes", ()) else 4 + chunks


def on(spec, backend):
    """The operator as a function of its arguments by name, on the backend of that name."""
    return functools.partial(spec.run, backend=backend)


def loss(results):
    return sum(result.sin().sum() for result in results)


def evaluate(spec, function, arguments):
    """The results and, if the operator has them, the gradients of all the float inputs."""
    inputs = leaves(arguments) if spec.has_gradients else []
    results = list(function(**arguments))
    if not inputs:
        return results
    return results + list(torch.autograd.grad(loss(results), inputs, materialize_grads=True))


def torch_operator_call(spec, backend, arguments):
    """The registered operator and its arguments."""
    operator = spec.operator
    leading = operator.leading(backend, True) if spec.has_gradients else (backend,)
    return operator.op, (*leading, *operator.inputs.type(**arguments))


def test_every_operator_in_the_index_has_a_spec():
    assert [spec.operator for spec in _parity.specs().values()] == list(_ops.OPERATORS)


# Values, layouts and bad input


def parity_marks(spec, variant):
    """A reference that loops over time is slow, so the quick run has it for one variant only."""
    return slow_unless_default(variant) if spec.time_axis else ()


@pytest.mark.parametrize(
    ("spec", "variant"),
    [
        pytest.param(spec, variant, id=f"{name}-{variant}", marks=parity_marks(spec, variant))
        for name, spec in SPECS.items()
        for variant in variant_names(spec.operator)
    ],
    indirect=["variant"],
)
def test_parity_cases(spec, variant):
    assert ParityReport(*_parity.measure(spec, variant.name)).failures == []


@each(is_fast, specs=SPECS | LAYOUTS)
def test_any_strides(spec, backend):
    arguments, generator = example(spec, backend), random.Random(0)
    strided = {k: scatter(x, generator) if torch.is_tensor(x) else x for k, x in arguments.items()}
    got = evaluate(spec, on(spec, backend.name), strided)
    assert_all_near(got, evaluate(spec, on(spec, "reference"), arguments))


@each(is_fast)
def test_empty_axes(spec, backend):
    declared = spec.operator.inputs
    for axis in declared.tensors[0].axes:
        arguments = example(spec, backend)
        for field in declared.tensors:
            if axis in field.axes:
                arguments[field.name] = arguments[field.name].narrow(field.axes.index(axis), 0, 0)
        try:
            spec.operator.check(declared.type(**arguments))
        except ValueError:
            # The operator's own rules forbid it, as the norm's do for an empty group.
            assert axis not in (spec.batch_axis, spec.time_axis, spec.channel_axis)
            continue
        got = evaluate(spec, on(spec, backend.name), arguments)
        assert_all_near(got, evaluate(spec, on(spec, "reference"), arguments))


@each()
def test_the_same_bits_every_time_and_for_any_thread_count(spec, backend):
    if is_kernel(spec, backend.name) and not backend.interpreted:
        arguments = example(spec, backend, **spec.large)
    else:
        arguments = example(spec, backend, 20 if backend.interpreted else 70)
    vx.set_num_threads(1)
    first = evaluate(spec, on(spec, backend.name), arguments)
    for threads in (5,) if backend.interpreted else (1, 2, 5):
        vx.set_num_threads(threads)
        assert all(map(torch.equal, first, evaluate(spec, on(spec, backend.name), arguments)))


@each(is_differentiable, is_fast)
def test_a_gradient_through_each_result_alone(spec, backend):
    arguments = example(spec, backend)
    inputs = leaves(arguments)

    def gradients(name):
        return [
            torch.autograd.grad(result.sin().sum(), inputs, None, True, materialize_grads=True)
            for result in on(spec, name)(**arguments)
        ]

    assert_all_near(gradients(backend.name), gradients("reference"))


@each(is_fast)
def test_the_meta_device(spec, backend):
    arguments = spec.example()
    on_meta = {k: x.to("meta") if torch.is_tensor(x) else x for k, x in arguments.items()}
    want = evaluate(spec, on(spec, "reference"), arguments)
    for name in (backend.name, "auto"):
        got = evaluate(spec, on(spec, name), on_meta)
        assert [(x.shape, x.dtype, x.is_meta) for x in got] == [
            (x.shape, x.dtype, True) for x in want
        ]


@each(is_kernel)
def test_the_torch_operator_names_a_bad_tensor(spec, backend):
    arguments = example(spec, backend)
    for field in spec.operator.inputs.tensors:
        tensor, freed = arguments[field.name], arguments[field.name].clone()
        freed.untyped_storage().resize_(0)
        for bad, error, message in [
            (tensor[None], ValueError, "has shape"),
            (tensor.to(torch.int8), TypeError, "is torch.int8"),
            (freed, ValueError, "cannot be read"),
        ]:
            op, values = torch_operator_call(spec, backend.name, arguments | {field.name: bad})
            with pytest.raises(error, match=f"^{field.name} {message}"):
                op(*values)


@pytest.mark.parametrize("name", SPECS)
def test_a_backend_that_is_not_declared_is_refused(name):
    spec = SPECS[name]
    for backend in {"cuda", *_backends.NAMES} - set(spec.operator.backends):
        with pytest.raises(ValueError, match=f"backend is '{backend}'"):
            on(spec, backend)(**spec.example())
        op, values = torch_operator_call(spec, backend, spec.example())
        with pytest.raises(ValueError, match=f"backend is '{backend}'"):
            op(*values)


# Tracing, compiling and exporting


@pytest.mark.slow
@each(is_kernel, specs=SPECS | LAYOUTS)
def test_opcheck(spec, backend):
    arguments = example(spec, backend, 5 if backend.interpreted else past_a_checkpoint(spec))
    if spec.has_gradients:
        leaves(arguments)
    torch.library.opcheck(*torch_operator_call(spec, backend.name, arguments))


@pytest.mark.slow
@each(is_kernel, is_differentiable)
def test_opcheck_without_the_optional_inputs(spec, backend):
    arguments, declared = example(spec, backend), spec.operator.inputs
    required = {f.name: arguments[f.name] for f in declared.tensors if not f.is_optional}
    leaves(required)
    torch.library.opcheck(*torch_operator_call(spec, backend.name, required))


def lengths_to_trace(spec, backend):
    """Plain backends loop over time, so their programs are for one length."""
    if is_plain(spec, backend.name):
        return [past_a_checkpoint(spec)]
    if spec.time_axis is None:
        return [None]
    # No other axis has the first length, or the compiler would assume that the two are equal.
    if backend.interpreted:
        return [7, 9]
    return [9, past_a_checkpoint(spec), past_a_checkpoint(spec, 3)]


@pytest.mark.slow
@each(is_fast, is_differentiable)
def test_one_compilation_serves_every_length(spec, backend):
    torch.compiler.reset()
    options = {"dynamic": True} if is_kernel(spec, backend.name) else {"backend": "aot_eager"}
    eager = on(spec, backend.name)
    compiled = torch.compile(lambda **arguments: eager(**arguments), fullgraph=True, **options)
    for index, length in enumerate(lengths_to_trace(spec, backend)):
        arguments = example(spec, backend, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_all_near(evaluate(spec, compiled, arguments), evaluate(spec, eager, arguments))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return tuple(self.function(**tensors))


@pytest.mark.slow
@each(is_fast)
def test_an_export_saves_loads_and_trains_at_other_lengths(spec, backend, tmp_path):
    declared, lengths = spec.operator.inputs, lengths_to_trace(spec, backend)

    def tensors(length):
        arguments = example(spec, backend, length)
        return {field.name: arguments[field.name] for field in declared.tensors}

    options = {name: value for name, value in spec.example().items() if name in declared.options}
    eager, time = functools.partial(on(spec, backend.name), **options), torch.export.Dim("time")
    shapes = {
        field.name: {field.axes.index(spec.time_axis): time}
        if len(lengths) > 1 and spec.time_axis in field.axes
        else None
        for field in declared.tensors
    }
    program = torch.export.export(Module(eager), (tensors(lengths[0]),), dynamic_shapes=(shapes,))
    torch.export.save(program, tmp_path / "program.pt2")
    loaded, x = torch.export.load(tmp_path / "program.pt2").module(), tensors(lengths[-1])
    assert_all_near(evaluate(spec, lambda **x: loaded(x), x), evaluate(spec, eager, x))


# torch.func, and batched or forward derivatives


class Problem:
    """An operator as a function of its float inputs, on one backend.

    Attributes:
        x: The float inputs, by name.
        first: The name of the first of them.
        parameters: The names of those without a batch axis. If there is none, the last of the
            required inputs and the one after it stand in.
    """

    def __init__(self, spec, backend, name, length=None):
        self.rest, floats = example(spec, backend, length), spec.operator.inputs.floats
        self.x = {field.name: self.rest.pop(field.name) for field in floats}
        self.first, self.function = floats[0].name, on(spec, name)
        self.parameters = [field.name for field in floats if spec.batch_axis not in field.axes]
        required = sum(not field.is_optional for field in floats)
        self.parameters = self.parameters or list(self.x)[required - 1 : required + 1]
        self.weight = self.x[self.parameters[0]]
        self.two_inputs = torch.stack([self.x[self.first], self.x[self.first].roll(1, -1)])

    def results(self, changes):
        return tuple(self.function(**self.x | self.rest | changes))

    def loss(self, changes):
        return loss(self.results(changes))

    def output(self, weight, first=None):
        """The first result, given the first parameter and perhaps the first input."""
        changes = {} if first is None else {self.first: first}
        return self.results(changes | {self.parameters[0]: weight})[0]

    def corner(self, weight):
        """A few values of the first result, since a Jacobian has a row for each."""
        return self.output(weight)[0].flatten()[-3:]

    def total(self, weight):
        return self.loss({self.parameters[0]: weight})


def vjp(p):
    results, pull_back = func.vjp(p.results, p.x)
    return pull_back(tuple(result.cos() for result in results))


def autograd_outside_vmap(p):
    weight = p.weight.clone().requires_grad_()
    outputs = torch.vmap(p.output, (None, 0))(weight, p.two_inputs)
    return torch.autograd.grad(outputs.sin().sum(), weight)


def batched_cotangents(p):
    weight = p.weight.clone().requires_grad_()
    output = p.output(weight)
    cotangents = torch.stack([output.sin(), output.cos()]).detach()
    return torch.vmap(lambda each: torch.autograd.grad(output, weight, each))(cotangents)


def dual_tensor(p, mode):
    with mode(), forward_ad.dual_level():
        output = p.output(p.weight, forward_ad.make_dual(*p.two_inputs))
        return tuple(forward_ad.unpack_dual(output))


REVERSE = {
    "grad": lambda p: func.grad(p.loss)(p.x),
    "vjp": vjp,
    "jacrev": lambda p: func.jacrev(p.corner)(p.weight),
    "jacrev of the last result": lambda p: func.jacrev(lambda x: p.results(x)[-1].flatten()[:2])(
        p.x
    ),
    "vectorised jacobian": lambda p: jacobian(p.corner, p.weight, vectorize=True),
    "grad of vmap": lambda p: func.grad(
        lambda weight: torch.vmap(lambda first: p.loss({p.first: first, p.parameters[0]: weight}))(
            p.two_inputs
        ).sum()
    )(p.weight),
    "vmap of jacrev": lambda p: torch.vmap(func.jacrev(p.corner))(
        torch.stack([p.weight, 2 * p.weight])
    ),
    "functionalize": lambda p: func.functionalize(p.results)(p.x),
    "autograd outside vmap": autograd_outside_vmap,
    "batched cotangents": batched_cotangents,
}
FORWARD = {
    "jvp": lambda p: func.jvp(p.results, (p.x,), (p.x,)),
    "jacfwd": lambda p: func.jacfwd(p.corner)(p.weight),
    "jvp of vmap": lambda p: func.jvp(torch.vmap(p.corner), (p.weight[None],), (p.weight[None],)),
    "hessian": lambda p: func.hessian(p.total)(p.weight),
    "dual tensor": lambda p: dual_tensor(p, torch.enable_grad),
    "dual tensor without gradients": lambda p: dual_tensor(p, torch.no_grad),
}


def assert_as_reference(spec, backend, transform, length=None, may_fall_back=False):
    want = transform(Problem(spec, backend, "reference", length))
    with pytest.MonkeyPatch.context() as patch:
        if not may_fall_back:
            patch.setitem(spec.operator.plain, "reference", None)
        assert_all_near(transform(Problem(spec, backend, backend.name, length)), want)


def length_for(spec, backend, name):
    """The commonest transforms also get a length of more than one chunk."""
    is_long = name in ("grad", "jacrev", "jvp") and not backend.interpreted
    return past_a_checkpoint(spec) if is_long else None


@pytest.mark.parametrize("name", REVERSE)
@each(is_fast, is_differentiable)
def test_reverse_mode(spec, backend, name):
    assert_as_reference(spec, backend, REVERSE[name], length_for(spec, backend, name))


@pytest.mark.parametrize("name", FORWARD)
@each(is_fast, is_differentiable)
def test_forward_mode(spec, backend, name):
    length = length_for(spec, backend, name)
    assert_as_reference(spec, backend, FORWARD[name], length, may_fall_back=True)


# Which inputs differ between samples, which decides the fold that `vmap` can use.
VARYING = {
    "first input": lambda p, masks: [p.first],
    "parameter": lambda p, masks: p.parameters[:1],
    "other inputs": lambda p, masks: [k for k in p.x if k != p.first and k not in p.parameters],
    "all but the first": lambda p, masks: [k for k in p.x if k != p.first],
    "mask": lambda p, masks: masks[-1:] or [p.first],
    "first input and mask": lambda p, masks: [p.first, *masks[-1:]],
    "parameter and mask": lambda p, masks: [p.parameters[-1], *masks[:1]],
}


@pytest.mark.parametrize("varying", VARYING)
@each(is_fast, is_differentiable)
def test_per_sample_gradients(spec, backend, varying):
    masks = [field.name for field in spec.operator.inputs.tensors if field.dtypes is BOOLS]

    def transform(p):
        # Samples are on the last axis.
        names, scales = VARYING[varying](p, masks), backend.put(torch.linspace(0.3, 1, SAMPLES))
        own = {name: p.x.pop(name)[..., None] * scales for name in names if name not in masks}
        bools = {
            name: torch.stack([p.rest[name].roll(i, -1) for i in range(SAMPLES)], -1)
            for name in names
            if name in masks
        }
        one = func.grad_and_value(lambda x, own, bools: p.loss(x | own | bools), (0, 1))
        return torch.vmap(one, (None, -1 if own else None, -1 if bools else None))(p.x, own, bools)

    # The interpreter takes a long input only where checkpoints are folded, and where they are not.
    is_long = not backend.interpreted or varying in ("first input", "first input and mask")
    assert_as_reference(spec, backend, transform, past_a_checkpoint(spec) if is_long else None)


@each(is_kernel, is_differentiable)
def test_vmap_over_sequences_makes_one_call(spec, backend, monkeypatch):
    p, kernels, calls = (
        Problem(spec, backend, backend.name),
        spec.operator.kernels(backend.name),
        [],
    )
    monkeypatch.setattr(kernels, "forward", lambda *arguments: calls.append(arguments))
    torch.vmap(p.output, (None, 0))(p.weight, p.two_inputs)
    assert len(calls) == 1


SECOND_DERIVATIVE = r"second derivative.*use_backend\('ref"


@each(is_kernel, is_differentiable)
def test_second_derivatives_of_kernels_raise_and_say_what_to_do(spec, backend):
    p = Problem(spec, backend, backend.name)

    def tangent_of_a_gradient(weight):
        total = p.total(weight.requires_grad_())
        with forward_ad.dual_level():
            torch.autograd.grad(total, weight, forward_ad.make_dual(total.detach(), total.detach()))

    seconds = func.jacrev(func.grad(p.total)), functools.partial(hessian, p.total)
    for second in (*seconds, tangent_of_a_gradient):
        with pytest.raises(NotImplementedError, match=SECOND_DERIVATIVE):
            second(p.weight)


@pytest.mark.slow
@needs_eager_fallback
@each(is_kernel, lambda spec, backend: spec.operator is _ops.SCAN)
def test_a_compiled_second_derivative_raises_too(spec, backend):
    """One operator is enough, because only the framework's routing decides this."""
    torch.compiler.reset()
    p = Problem(spec, backend, backend.name)
    twice = func.grad(lambda weight: func.grad(p.total)(weight).sum())
    with pytest.raises(NotImplementedError, match=SECOND_DERIVATIVE):
        torch.compile(twice, backend="aot_eager")(p.weight)


@pytest.mark.slow
@each(is_fast, is_plain, is_differentiable)
def test_plain_backends_have_second_derivatives(spec, backend):
    def second(p):
        return func.jacrev(func.grad(p.total))(p.weight)

    assert_as_reference(spec, backend, second, past_a_checkpoint(spec))


# Step operators


def step(spec, backend, arguments):
    """Runs the operator on the states themselves. Returns its output and those states."""
    operator = spec.operator
    with torch.no_grad():
        output = operator(operator.inputs.type(**arguments), backend)
    return output, *(arguments[name] for name in operator.states)


@pytest.mark.slow
@each(is_step, is_fast)
def test_a_compiled_step_updates_its_states(spec, backend):
    torch.compiler.reset()
    got, want = example(spec, backend), example(spec, backend)
    output = torch.compile(lambda x: step(spec, backend.name, x)[0], fullgraph=True)(got)
    states = [got[name] for name in spec.operator.states]
    assert_all_near([output, *states], step(spec, backend.name, want))


@each(is_step, is_fast)
def test_a_step_under_vmap(spec, backend):
    shared, names = (
        example(spec, backend),
        [spec.operator.inputs.tensors[0].name, *spec.operator.states],
    )
    shared.pop(spec.slot_indices, None)
    if spec.slot_indices:
        batch = len(shared[names[0]])
        shared |= {name: shared[name][:batch] for name in spec.operator.states}
    samples = [{name: shared[name] * scale for name in names} for scale in (1, 2, 3)]
    stacked = {name: torch.stack([sample[name] for sample in samples]) for name in names}
    outputs = torch.vmap(lambda own: step(spec, backend.name, shared | own)[0])(stacked)
    for index, sample in enumerate(samples):
        got = [outputs[index], *(stacked[name][index] for name in spec.operator.states)]
        assert_all_near(got, step(spec, backend.name, shared | sample))


@each(is_step, is_kernel)
def test_an_expanded_state_is_refused(spec, backend):
    for name in spec.operator.states:
        x = example(spec, backend)
        with pytest.raises(ValueError, match=f"{name} has elements that share memory"):
            step(spec, backend.name, x | {name: x[name][:1].expand_as(x[name])})


@each(is_step, is_kernel)
def test_a_lazily_negated_state(spec, backend):
    for name in spec.operator.states:
        x = example(spec, backend)
        x[name] = torch.complex(x[name], -x[name]).conj().imag
        assert_all_near(
            step(spec, backend.name, x), step(spec, backend.name, example(spec, backend))
        )


@each(is_step, is_kernel)
def test_autograd_notices_that_a_saved_state_changed(spec, backend):
    x, weight = example(spec, backend), backend.put(torch.ones(1)).requires_grad_()
    totals = [(x[name] * weight).sum() for name in spec.operator.states]
    step(spec, backend.name, x)
    for total in totals:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


def with_slots(spec, backend, indices, slots, **sizes):
    arguments = example(spec, backend, slots=slots, **sizes, **{spec.batch_axis: len(indices)})
    return arguments | {spec.slot_indices: backend.put(torch.tensor(indices))}


@each(has_slots, is_kernel)
def test_an_index_past_the_pool_changes_nothing(spec, backend):
    x = with_slots(spec, backend, [3, -1, 4], slots=3)
    before = {name: x[name].clone() for name in spec.operator.states}
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=f"{spec.slot_indices} reaches 4, but there are 3 st"):
            step(spec, backend.name, x)
    else:
        assert step(spec, backend.name, x)[0][::2].isnan().all()
    assert all(torch.equal(x[name], before[name]) for name in before)


@each(has_slots, lambda spec, backend: backend == "rust")
def test_on_a_cpu_sequences_that_share_a_slot_all_start_from_its_old_state(spec, backend):
    vx.set_num_threads(3)
    x = with_slots(spec, backend, [1, 0, 1, 1, -1, 0, 1, 1], slots=2, **spec.large)
    indices = x[spec.slot_indices]
    apart = x | {name: x[name][indices] for name in spec.operator.states}
    output, *states = step(spec, backend.name, x)
    want, *rows = step(spec, backend.name, apart | {spec.slot_indices: None})
    assert torch.equal(output[indices >= 0], want[indices >= 0])
    # The last sequence to name a slot is the one that is kept.
    assert all(map(torch.equal, states, (each[[5, 7]] for each in rows)))


@each(has_slots, lambda spec, backend: backend == "triton")
def test_on_a_gpu_sequences_that_share_a_slot_give_nan(spec, backend):
    x = with_slots(spec, backend, [1, -1, 2, 1, -1], slots=3)
    befores = [x[name].clone() for name in spec.operator.states]
    output, *states = step(spec, backend.name, x)
    assert output.isnan().flatten(1).all(1).tolist() == [True, False, False, True, False]
    for state, before in zip(states, befores, strict=True):
        assert torch.equal(state[:2], before[:2]) and not torch.equal(state[2], before[2])
