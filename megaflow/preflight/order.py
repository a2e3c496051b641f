"""Faults in the keys that say which training rows come when."""

from collections.abc import Iterator

from megaflow.config.schema import Config
from megaflow.data.curriculum import curriculum_of
from megaflow.data.mix import source_weights
from megaflow.errors import UserError
from megaflow.preflight.flow import Flow


def order_faults(config: Config, flow: Flow) -> Iterator[str]:
    for read in source_weights, curriculum_of:
        try:
            read(config.data)
        except UserError as error:
            yield str(error)
    if config.data.curriculum and flow.data != "prompts":
        yield f"data.curriculum goes by the scores of responses, and flow={config.flow} samples none"
