"""A chat template with its arguments. This is the only place that runs one."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megaflow.errors import UserError
from megaflow.models.chat.conversation import Message

TEMPLATE_KEY = "model.custom_chat_template"
OTHER_TEMPLATE = f"change the row, or name another template with {TEMPLATE_KEY}"
_ARGUMENTS_KEY = "data.apply_chat_template_kwargs"
_RESERVED = ("tokenize", "conversation", "messages")
_FOR_PROMPTS = ("add_generation_prompt", "continue_final_message")


class TemplateRefusal(UserError):
    pass


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.source = str(arguments.get("chat_template") or tokenizer.chat_template or "")
        for name in arguments:
            if name in _RESERVED:
                raise UserError(f"{_ARGUMENTS_KEY}.{name} cannot be set")
            if name not in ("chat_template", "continue_final_message") and name not in self.source:
                raise UserError(f"{_ARGUMENTS_KEY}.{name} is not read by the model's chat template")
        self.switches: list[str] = re.findall(r"""['"](/\w+)['"]""", self.source)  # such as /no_think in a message
        self.default_tools = arguments.get("tools") or []
        self.prompt_options = {name: arguments[name] for name in _FOR_PROMPTS if name in arguments}
        if arguments.get("continue_final_message"):
            self.prompt_options.setdefault("add_generation_prompt", False)
        self._arguments = {name: value for name, value in arguments.items() if name not in (*_FOR_PROMPTS, "tools")}

    def apply(self, messages: Sequence[Message], opens_turn: bool, options: Mapping[str, Any]) -> str:
        if not self.source:
            raise TemplateRefusal(
                f"the model has no chat template, so prompts and responses must be plain text; or set {TEMPLATE_KEY}"
            )
        arguments = {"add_generation_prompt": opens_turn, **self._arguments, **options, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(f"the chat template refuses this conversation ({error}); {OTHER_TEMPLATE}") from None

    def attempt(self, messages: Sequence[Message], **options: Any) -> str:
        """Return the text of a finished conversation, or no text if the template refuses it."""
        try:
            return self.apply(messages, False, options)
        except TemplateRefusal:
            return ""

    def has_role(self, role: str) -> bool:
        """Say whether the template compares a message's role with this one."""
        comparison = r"""role['"\]]*\s*(?:==|!=|in)\s*[\[(]?(?:['"]\w+['"],\s*)*"""
        return bool(re.search(f"""{comparison}['"]{re.escape(role)}['"]""", self.source))


def chosen_template(setting: str | None, arguments: Mapping[str, Any]) -> str | None:
    """Return the text of the template that the config puts in place of the model's own, if it names one."""
    if not setting:
        return arguments.get("chat_template") or None
    if arguments.get("chat_template"):
        raise UserError(f"{TEMPLATE_KEY} and {_ARGUMENTS_KEY}.chat_template are both set; keep the first")
    if _is_jinja(setting):
        return setting
    path = Path(setting).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            text = json.loads(text)["chat_template"]
    except OSError as error:
        raise UserError(f"{TEMPLATE_KEY}={setting} is neither a Jinja template nor a file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{TEMPLATE_KEY}: {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{TEMPLATE_KEY}: {path} should be a JSON object with a 'chat_template'") from None
    if not isinstance(text, str) or not _is_jinja(text):
        raise UserError(f"{TEMPLATE_KEY}: {path} does not hold one Jinja template")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
