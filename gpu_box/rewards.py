"""Rewards that vary within every group whatever the model says, so that no step is left without work."""

import zlib
from typing import Any


def checksum(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    return zlib.crc32(solution_str.encode(errors="replace")) / 2**32


async def checksum_after_asking(data_source: str, solution_str: str, ground_truth: str, judge: Any) -> float:
    await judge.ask(solution_str, max_tokens=2)
    return checksum(data_source, solution_str, ground_truth)
