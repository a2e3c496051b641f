"""The renderer that a config describes, and the model with what its rendering adds to it."""

from dataclasses import replace
from typing import Any

from megaflow.config.schema import Config
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import chosen_template
from megaflow.models.hub import Model
from megaflow.models.tokenizer import stop_tokens


def load_renderer(config: Config, model: Model, tokenizer: Any) -> Renderer:
    """Return the actor's renderer. A template that the config names becomes the tokenizer's own."""
    arguments = config.data.apply_chat_template_kwargs
    if template := chosen_template(config.model.custom_chat_template, arguments):
        tokenizer.chat_template = template  # a reward manager gets this tokenizer too
    return Renderer(tokenizer, arguments, stop_tokens(model, tokenizer))


def for_chat(model: Model, config: Config, renderer: Renderer, is_templated: bool) -> Model:
    """Return the model with the config's template and, if the data goes through a template, with its ends of turn."""
    tokenizer = renderer.encoder.tokenizer
    if config.model.custom_chat_template or config.data.apply_chat_template_kwargs.get("chat_template"):
        model = replace(model, chat_template=tokenizer.chat_template)
    if is_templated and model.spec.head == "language":
        declared = stop_tokens(model, tokenizer)
        ends = [token for token in renderer.endings.ids if token < model.spec.vocab]
        model = replace(model, turn_ends=tuple(sorted({*ends, *declared})))
    return model
