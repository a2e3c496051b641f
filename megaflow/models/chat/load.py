"""The renderer that a config describes, and the model with what its rendering adds to it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import chosen_template
from megaflow.models.hub import Model
from megaflow.models.tokenizer import stop_tokens


def load_renderer(config: Config, model: Model, tokenizer: Any) -> Renderer:
    """Return the actor's renderer. A template that the config or the adapter brings becomes the tokenizer's own."""
    arguments = config.data.apply_chat_template_kwargs
    if template := chosen_template(config.model.custom_chat_template, arguments) or _adapters_template(model):
        tokenizer.chat_template = template  # a reward manager gets this tokenizer too
    return Renderer(tokenizer, arguments, stop_tokens(model, tokenizer))


def for_chat(model: Model, config: Config, renderer: Renderer, is_templated: bool) -> Model:
    """Return the model with the template in use and, if the data goes through a template, with its ends of turn."""
    tokenizer = renderer.encoder.tokenizer
    is_chosen = config.model.custom_chat_template or config.data.apply_chat_template_kwargs.get("chat_template")
    if is_chosen or _adapters_template(model):
        model = replace(model, chat_template=tokenizer.chat_template)
    if is_templated and model.spec.head == "language":
        declared = stop_tokens(model, tokenizer)
        ends = [token for token in renderer.endings.ids if token < model.spec.vocab]
        model = replace(model, turn_ends=tuple(sorted({*ends, *declared})))
    return model


def _adapters_template(model: Model) -> str | None:
    """Return the template that the starting adapter was tuned on, if it was saved with another than its base's."""
    folder = model.spec.lora.folder if model.spec.lora else None
    template = _saved_template(folder) if folder else None
    return template if template and template != _saved_template(model.folder) else None


def _saved_template(folder: Path) -> str | None:
    """Return a folder's default template, from the first of the places where transformers has kept one."""
    for name in "chat_template.jinja", "chat_template.json", "tokenizer_config.json":
        path = folder / name
        try:
            text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
            template = json.loads(text).get("chat_template") if text and path.suffix == ".json" else text
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}.get("default")
        except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
            raise UserError(f"cannot read the chat template in {path}: {error}") from None
        if template:
            return str(template)
    return None
