"""Makes Triton's interpreter quicker, by skipping work that cannot change a result.

A kernel's arrays are tiny here, so nearly all of the interpreter's time is its own bookkeeping.
"""

import triton.language as tl
from triton.runtime import interpreter


def speed_up(patch):
    """Applies the changes through `patch`, a `pytest.MonkeyPatch`."""
    _call_helpers_directly(patch)
    _reuse_types(patch)
    _skip_needless_broadcasts(patch)
    # The interpreter computes the overflow checks, and then ignores them.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patch.setattr(interpreter.interpreter_builder, "options", options)


def _call_helpers_directly(patch):
    """Each call of a helper would patch the language again, though the kernel's launch has."""
    call = interpreter.InterpretedFunction.__call__

    def call_helper(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("vortex_rs")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call_helper)


def _reuse_types(patch):
    """Each operation would build and validate its result's type and shape anew."""
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    find_dtype, types, tensors, dtypes = interpreter._get_np_dtype, {}, {}, {}

    def init_type(self, element_ty, shape):
        key = element_ty.name, *map(int, shape.values if isinstance(shape, tl.tuple) else shape)
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self), handle=None)
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    patch.setattr(tl.block_type, "__init__", init_type)
    patch.setattr(tl.tensor, "__init__", init_tensor)
    patch.setattr(interpreter, "_get_np_dtype", numpy_dtype)


def _skip_needless_broadcasts(patch):
    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value

    def broadcast_if_needed(left, right):
        is_same = left.type.is_block() == right.type.is_block()
        if is_same and left.handle.data.shape == right.handle.data.shape:
            return left, right
        return broadcast(left, right)

    patch.setattr(semantic, "broadcast_impl_value", broadcast_if_needed)
