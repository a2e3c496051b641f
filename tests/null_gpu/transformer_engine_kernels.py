"""Plain PyTorch in the place of Transformer Engine's C++ extension, so that its real Python runs and computes.

Only what a bf16 or fp32 GPT model calls is here. Any other function of the extension raises when it is called.
"""

import enum
import re
import sys
import types
from pathlib import Path

import torch

_DTYPES = "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"
DType = enum.IntEnum("DType", _DTYPES)
Backend = enum.IntEnum("Backend", "NVTE_F16_arbitrary_seqlen NVTE_FP8 NVTE_No_Backend")
_TORCH_DTYPES = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}


def _product(a, transposes_a, b, transposes_b):
    """The extension follows cuBLAS, which sees matrices by column: so this is `b` times `a`."""
    if a.dtype != b.dtype or not (a.is_contiguous() and b.is_contiguous()):
        raise ValueError("Transformer Engine multiplies contiguous tensors of one dtype")
    a = a.float().flatten(0, -2)
    b = b.float()
    return (b.flatten(0, -2).T if transposes_b else b) @ (a.T if transposes_a else a)


def _store(out, result, accumulates):
    result = result.view(out.shape)
    out.data.copy_(out + result if accumulates else result)  # a kernel does not count as a change for autograd


@torch.no_grad()
def generic_gemm(a, transposes_a, b, transposes_b, out, quantizer, dtype, bias, *rest, **overlap_and_factors):
    _, _, _, is_gradient, _, _, accumulates, _ = rest
    result = _product(a, transposes_a, b, transposes_b)
    bias_gradient = None
    if bias is not None and is_gradient:
        bias_gradient = b.float().flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        out = torch.empty_like(result, dtype=b.dtype if dtype is None else _TORCH_DTYPES[int(dtype)])
    _store(out, result, accumulates)
    return out, bias_gradient, None, None


@torch.no_grad()
def te_general_grouped_gemm(a, transposes_a, b, transposes_b, outs, dtype, rows, biases, bias_dtype, is_joined, *rest):
    _, _, _, _, accumulates, *_ = rest
    for left, right, out in zip(a, b, outs[0].split(list(rows)) if is_joined else outs, strict=True):
        _store(out, _product(left, transposes_a, right, transposes_b), accumulates)
    return biases


@torch.no_grad()
def rmsnorm_fwd(values, weight, eps, out, quantizer, dtype, margin, is_zero_centred):
    inverse_rms = (values.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    normalised = values * inverse_rms * (weight.float() + is_zero_centred)
    return normalised.to(_TORCH_DTYPES[int(dtype)]), None, inverse_rms.flatten()


@torch.no_grad()
def rmsnorm_bwd(grad, values, inverse_rms, weight, margin, is_zero_centred):
    inputs = values.view(-1, len(weight))
    gradients = torch.ops.aten._fused_rms_norm_backward(
        grad.view_as(inputs), inputs, weight.shape, inverse_rms[:, None], weight + is_zero_centred, [True, True]
    )
    return gradients[0].view_as(values), gradients[1]


@torch.no_grad()
def multi_tensor_l2norm(chunk_size, overflow, tensor_lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in tensor_lists[0]])
    return norms.norm()[None], norms if per_tensor else None


@torch.no_grad()
def multi_tensor_scale(chunk_size, overflow, tensor_lists, factor):
    for source, target in zip(*tensor_lists, strict=True):
        target.copy_(source * factor)


@torch.no_grad()
def multi_tensor_adam(chunk_size, overflow, tensor_lists, lr, beta1, beta2, eps, step, is_decoupled, corrects, decay):
    if not (is_decoupled and corrects):
        raise NotImplementedError("the null GPU has only AdamW with bias correction")
    for grad, parameter, mean, mean_square, *masters in zip(*tensor_lists, strict=True):
        [master] = masters or [parameter]
        new_mean = mean.float().lerp(grad, 1 - beta1)
        new_square = mean_square.float().lerp(grad.square(), 1 - beta2)
        direction = new_mean / (1 - beta1**step) / ((new_square / (1 - beta2**step)).sqrt() + eps)
        master.sub_(lr * (direction + decay * master))
        for stored, new in (mean, new_mean), (mean_square, new_square), (parameter, master):
            stored.copy_(new)


class _Absent(type):
    """A class, enumeration or function of the extension that modules only name as they are imported."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return hash((cls.__name__, name))

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the null GPU has no equivalent of Transformer Engine's {cls.__name__}")


def replace_extension(common):
    extension = types.ModuleType("transformer_engine_torch")
    functions = [generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd]
    functions += [multi_tensor_l2norm, multi_tensor_scale, multi_tensor_adam]
    names = vars(extension)
    names |= {function.__name__: function for function in functions}
    extension.DType = DType
    extension.NVTE_Fused_Attn_Backend = Backend
    extension.get_num_cublas_streams = lambda: 4
    extension.get_cudnn_version = torch.backends.cudnn.version
    extension.get_cublasLt_version = lambda: 130100

    def absent(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return names.setdefault(name, _Absent(name, (), {}))

    extension.__getattr__ = absent
    # One module imports everything with a star, so it has to be told every name that the package uses.
    sources = Path(common.__file__).parents[1].glob("pytorch/**/*.py")
    extension.__all__ = sorted({name for source in sources for name in re.findall(r"\btex\.(\w+)", source.read_text())})
    common.load_framework_extension = lambda framework: sys.modules.update(transformer_engine_torch=extension)
