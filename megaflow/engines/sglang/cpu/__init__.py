"""All that lets the unmodified SGLang run without a GPU."""

import os

SGLANG_PLATFORM = "megaflow_cpu"


def activate_sglang_platform() -> str | None:
    """SGLang's entry point for platforms. It asks every installed one, so stay out of other people's runs."""
    return (
        "megaflow.engines.sglang.cpu.platform.PlainCpu"
        if os.environ.get("SGLANG_PLATFORM") == SGLANG_PLATFORM
        else None
    )
