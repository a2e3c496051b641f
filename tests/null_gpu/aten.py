"""Makes PyTorch's CUDA operators compute, in every thread, by wrapping their kernels in the dispatcher.

An operator is first rehearsed: its real CUDA code checks the arguments, allocates the outputs and launches kernels
that do nothing. Its CPU kernel, or its plain equivalent, then fills those outputs.
"""

import contextlib
import warnings

import torch

from . import graphs
from .device import current_stream, driver, host_alias, on_host, rehearsing
from .equivalents import EQUIVALENTS

# These launch no kernel of their own: they allocate, describe, or copy and fill through the runtime.
_LEFT_ALONE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_set_to",
    "resize_",
    "set_",
}
_libraries = []  # a library's kernels last as long as it does


def install_with_cuda(torch_module):
    """Processes that never use a device, such as Ray's own, pay nothing."""
    torch_module.cuda._lazy_call(_install)


def _install():
    graphs.install()
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that kernels are overridden
        for operator in list(_operators()):
            library.impl(operator, _wrap(operator), "CUDA", with_keyset=True, allow_override=True)


def _operators():
    yield torch.ops.aten.copy_.default  # one kernel for all devices, which launches CUDA's itself
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            continue
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        has_host_kernel = packet in EQUIVALENTS or torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
        if has_host_kernel and packet not in _LEFT_ALONE and not operator.is_view:
            yield operator


def _wrap(operator):
    real = torch.library.get_kernel(operator, "CUDA")
    name = operator.overloadpacket.__name__
    if name == "pow" and operator._overloadname.startswith("Scalar"):
        return _power_of_number
    compute = EQUIVALENTS.get(name, operator)
    # Indexing by a mask carries such a tag only because it calls `nonzero`.
    reads_back = name != "index" and {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
        *operator.tags
    }
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    tensor_places = [i for i, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor"]

    def kernel(keys, *args, **kwargs):
        args = _with_numbers_as_tensors(args, tensor_places)
        if reads_back and not kwargs.get("output_size"):
            return _compute_and_upload(compute, args, kwargs)
        if driver.null_gpu_is_rehearsing():
            return real.call_boxed(keys, *args, **kwargs)
        is_seeded = is_random and not driver.null_gpu_is_capturing()
        with _seeded_by_device(args, kwargs) if is_seeded else contextlib.nullcontext():
            with rehearsing():
                outputs = real.call_boxed(keys, *args, **kwargs)
            if _is_zeroing(operator, args) and outputs.is_contiguous():  # SGLang's cache is most of a card
                graphs.run_or_record(driver.null_gpu_clear, outputs.data_ptr(), outputs.nbytes)
            else:
                host_kwargs = {name: on_host(value) for name, value in kwargs.items()}
                graphs.run_or_record(_compute_into, on_host(outputs), compute, _aliases(operator, args), host_kwargs)
        if _is_unawaited_download(operator, args):
            driver.null_gpu_withhold(outputs.data_ptr(), outputs.nbytes, current_stream())
        return outputs

    return kernel


def _aliases(operator, args):
    """Several processes may copy from the same shared bytes at once."""
    if operator is torch.ops.aten.copy_.default and args[1].is_cuda:
        return on_host(args[0]), host_alias(args[1], is_only_read=True), *args[2:]
    return on_host(args)


def _is_zeroing(operator, args):
    return operator is torch.ops.aten.zero_.default or (operator is torch.ops.aten.fill_.Scalar and args[1] == 0)


def _is_unawaited_download(operator, args):
    if operator is not torch.ops.aten.copy_.default or driver.null_gpu_is_capturing():
        return False
    target, _, *non_blocking = args
    return any(non_blocking) and not target.is_cuda and target.is_contiguous() and target.is_pinned()


def _power_of_number(keys, base, exponent, **out):
    """The real kernel puts the base on the device as a wrapped number, which the dispatcher cannot hand to Python."""
    return torch.pow(exponent.new_full((), base, dtype=torch.result_type(base, exponent)), exponent, **out)


def _with_numbers_as_tensors(args, tensor_places):
    """The dispatcher hands Python the 2 of `x * 2` as a number, but takes only a tensor back."""
    numbers = [i for i in tensor_places if i < len(args) and isinstance(args[i], int | float | complex)]
    if not numbers:
        return args
    args = list(args)
    other = next(arg for arg in reversed(args) if isinstance(arg, torch.Tensor))
    for place in numbers:
        number = args[place]
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
        promoted = torch.result_type(other, number)
        args[place] = exact if torch.result_type(other, exact) == promoted else exact.to(promoted)
    return args


def _compute_into(outputs, function, args, kwargs):
    _fill(outputs, function(*args, **kwargs))


def _fill(outputs, results):
    if isinstance(outputs, tuple | list):
        for output, result in zip(outputs, results, strict=False):  # equivalents leave out what nobody reads
            _fill(output, result)
    elif isinstance(outputs, torch.Tensor) and results is not None and outputs.data_ptr() != results.data_ptr():
        outputs.copy_(results.reshape(outputs.shape))


def _compute_and_upload(function, args, kwargs):
    """An operator that reads values back to shape its output cannot be rehearsed. It costs a launch and a wait."""
    driver.null_gpu_launch_computed(current_stream())
    torch.cuda.current_stream().synchronize()
    results = function(*on_host(args), **{name: on_host(value) for name, value in kwargs.items()})

    def upload(result):
        if not isinstance(result, torch.Tensor):
            return result
        output = torch.empty_like(result, device=args[0].device)
        host_alias(output).copy_(result)
        return output

    return tuple(map(upload, results)) if isinstance(results, tuple) else upload(results)


@contextlib.contextmanager
def _seeded_by_device(args, kwargs):
    """Random numbers follow the state of the CUDA generator, and leave the CPU's as it was."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    generator = given[0] if given else torch.cuda.default_generators[torch.cuda.current_device()]
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
