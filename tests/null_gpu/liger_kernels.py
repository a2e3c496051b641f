"""Liger's Triton kernels run in the interpreter. Those in the CuTe DSL need a real driver."""


def take_plain_head(module):
    """Liger's own PyTorch version of the head takes the place of its kernel for Hopper."""
    module._load_sm90_function = lambda: module._FusedLinearPPOFallbackFunction


def take_triton(dispatch):
    dispatch.set_impl("nvidia-triton")
