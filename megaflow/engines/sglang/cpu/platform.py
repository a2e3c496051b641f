"""An SGLang platform of plain PyTorch operations. SGLang's own CPU platform needs Intel's AMX kernels."""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class PlainCpu(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def empty_cache(self) -> None:
        """Do nothing. The stock one runs a full garbage collection, half a second at each flush."""

    def get_dispatch_key_name(self) -> str:
        return "native"
