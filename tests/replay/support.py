"""What several tests of replay share."""

import numpy as np

from megaflow.batch import Batch, Ragged
from megaflow.packing.routes import routes_column

R2 = "actor.router_replay.mode=R2"
R3 = "actor.router_replay.mode=R3"


def rows_with_routes(*routes):
    """Rows of the same ten tokens. Each has one expert for each token that is read, or none at all."""
    responses = Ragged.of([[7, 8]] * len(routes))
    return Batch(
        prompts=Ragged.of([range(8)] * len(routes)),
        responses=responses,
        response_mask=responses.like(responses.values > 0),
    ).join(routes_column([np.array(row, np.uint8).reshape(-1, 1, 1) for row in routes]))


AGENT = """
    import zlib

    async def solve(task, model):
        first = await model.chat(task.messages, max_tokens=6)
        for text in "More", "Less":  # the second is a branch
            reply = await model.chat([*task.messages, first.message, dict(role="user", content=text)], max_tokens=6)
        return zlib.crc32(reply.text.encode()) % 3
"""
