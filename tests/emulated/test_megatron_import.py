"""What importing Megatron pulls in where there is a GPU."""

from tests.emulated.launcher import on_null_gpu

PROGRAM = """
import os, sys
import megaflow.engines.megatron.engine
from megaflow.engines.megatron.on_gpu import show_deep_ep
from megatron.core.transformer.moe import token_dispatcher

imported = [name for name in ("deep_ep", "flash_mla", "flashinfer") if sys.modules.get(name)]
print(imported, token_dispatcher.fused_dispatch)
os.environ["EP_SUPPRESS_NCCL_CHECK"] = "1"
show_deep_ep()
print(bool(sys.modules.get("deep_ep")), callable(token_dispatcher.fused_dispatch))
"""


def test_deep_ep_stays_hidden_until_a_config_asks_for_it():
    """Its import would fail here, since it finds another NCCL than its own."""
    assert on_null_gpu("python", "-c", PROGRAM).splitlines()[-2:] == ["[] None", "True True"]
