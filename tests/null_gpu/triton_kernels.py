"""Runs Triton kernels in Triton's interpreter, on the device's memory. Other packages' kernels do nothing."""

import contextlib
import ctypes
import functools
import inspect
import math
import sys
import threading

import numpy
import torch

from . import graphs, sglang_equivalents, sglang_kernels
from .device import current_stream, driver, host_alias

_COMPUTED_PACKAGES = ("megaflow.", "megatron.", "transformer_engine.", "fla.", "liger_kernel.", "sglang.", "tests.")
_lock = threading.Lock()  # the interpreter patches `triton.language` for the whole process while it runs


def install(jit):
    jit.JITFunction.run = _run


def skip_tuning(autotuner):
    """No configuration is faster than another here."""
    autotuner.Autotuner._bench = lambda *args, **options: [0.0] * 3


def _run(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    if kernel.fn.__module__.startswith("sglang.") and kernel.fn.__name__ in sglang_equivalents.OF_TRITON:
        sglang_kernels.launch(sglang_equivalents.OF_TRITON[kernel.fn.__name__], *args, **kwargs)
        return
    if not kernel.fn.__module__.startswith(_COMPUTED_PACKAGES) or sglang_kernels.is_warming_up():
        driver.launch(current_stream())
        return
    driver.null_gpu_launch_computed(current_stream())
    host_kwargs = {name: _on_host(value) for name, value in kwargs.items()}
    graphs.run_or_record(_interpret, kernel, grid, _on_host(args), host_kwargs)


def _interpret(kernel, grid, args, kwargs):
    # Lanes that are masked off may overflow or divide by zero, as they do on a GPU.
    with _lock, _interpreting(type(kernel)), numpy.errstate(all="ignore"):
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


def _on_host(argument):
    if isinstance(argument, tuple):
        return tuple(map(_on_host, argument))
    if isinstance(argument, float):
        return _Float(argument)
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.is_cuda:
        return host_alias(argument, most_bytes=math.inf)  # a kernel touches only what it indexes
    if argument.numel() and not argument.is_pinned():
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return argument


@functools.cache
def _interpreted(function):
    return _interpreter().InterpretedFunction(function)


class _LoopCounter(int):
    """In a compiled kernel it is a tensor, which flash-linear-attention widens."""

    def to(self, dtype):
        return int(self)


class _Float(float):
    """In a compiled kernel such an argument is a tensor, which Liger casts to fp32."""

    def to(self, dtype):
        assert dtype.is_fp32()
        return self


@contextlib.contextmanager
def _interpreting(jit_function):
    """Lets a kernel call other jitted functions, such as `tl.sum`, and leaves Triton fit to compile afterwards."""
    interpreter = _interpreter()
    patch_language = interpreter._patch_lang
    refuse_call = jit_function.__call__
    patched_modules = {}

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules[function.__module__] = patch_language(function)
            if function.__module__.startswith("fla."):
                function.__globals__["range"] = lambda *bounds: map(_LoopCounter, range(*bounds))
            if function.__module__.startswith(("sglang.", "liger_kernel.")):
                _follow_the_language(function.__globals__)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    jit_function.__call__ = lambda helper, *args, **kwargs: _interpreted(helper.fn)(*args, **kwargs)
    try:
        yield
    finally:
        interpreter._patch_lang = patch_language
        jit_function.__call__ = refuse_call
        for module, scope in reversed(patched_modules.items()):
            scope.restore()
            if module.startswith("fla."):
                del sys.modules[module].range


def _follow_the_language(names):
    """A name such as `exp = tl.exp` would keep the compiler's function, where the interpreter has put its own."""
    import triton.language as tl

    for name, value in names.items():
        if not inspect.isfunction(value) or not hasattr(tl, value.__name__):
            continue
        if tl.core.is_builtin(value) or value.__module__.endswith(".libdevice"):  # the interpreter has no libdevice
            names[name] = functools.partial(lambda own, *args: getattr(tl, own)(*args), value.__name__)


def _remembering_by_name(function):
    known = {}

    def look_up(dtype):
        if dtype.name not in known:
            known[dtype.name] = function(dtype)
        return known[dtype.name]

    return look_up


@functools.cache
def _interpreter():
    """Imports the interpreter and teaches it bf16, which it holds as integers, truncates to, and cannot add."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl
    binary = builder.binary_op
    unary = builder.unary_op
    dot = builder.create_dot
    atomic = builder.create_atomic_rmw

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)

    def narrow(data):
        rounded = torch.tensor(data.astype(numpy.float32), device="cpu").bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_with_rounding(self, source, dtype):
        return narrow(widen(source).data) if dtype.scalar == tl.bfloat16 else cast(self, widen(source), dtype)

    def in_fp32(operation):
        def apply(self, *operands_and_function):
            *operands, function = operands_and_function
            result = operation(self, *map(widen, operands), function)
            is_bf16 = operands[0].dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            return narrow(result.data) if is_bf16 else result

        return apply

    def atomic_with_bf16(self, operation, pointers, values, mask, *order):
        if values.dtype.scalar != tl.bfloat16:
            return atomic(self, operation, pointers, values, mask, *order)
        assert operation.name == "FADD"
        before = numpy.zeros_like(values.data)
        for lane in zip(*mask.data.nonzero(), strict=True):  # one by one, since lanes may share an address
            cell = ctypes.c_uint16.from_address(int(pointers.data[lane]))
            before[lane] = cell.value
            terms = numpy.array([cell.value, values.data[lane]], numpy.uint16)
            cell.value = narrow(widen(interpreter.TensorHandle(terms, tl.bfloat16)).data.sum(keepdims=True)).data[0]
        return interpreter.TensorHandle(before, tl.bfloat16)

    # The interpreter goes through a grid one program at a time, and these two spare it a quarter of its work.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False, allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3")
    )
    interpreter._get_np_dtype = _remembering_by_name(interpreter._get_np_dtype)
    # These only let a kernel begin while the one before it ends.
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    builder.cast_impl = cast_with_rounding
    builder.binary_op = in_fp32(binary)
    builder.unary_op = in_fp32(unary)
    builder.create_dot = lambda self, left, right, *others: dot(self, widen(left), widen(right), *others)
    builder.create_atomic_rmw = atomic_with_bf16
    builder.get_bf16 = lambda self, value: narrow(numpy.array([value]))
    return interpreter
