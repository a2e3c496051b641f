"""Gemma 3 from 4B up, with a vision tower that is not trained."""

from dataclasses import replace

from megaflow.models.families import gemma3_text

ARCHITECTURE = replace(
    gemma3_text.ARCHITECTURE,
    classifier_name=None,
    untrained=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
)
