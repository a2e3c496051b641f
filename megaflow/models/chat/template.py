"""Run a chat template, and find out by trial how it spells calls, tools, reasoning and roles.

This is the only place that runs a template.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import REASONING, REASONING_TAG, JsonText, Message, function_of

TEMPLATE_KEY = "model.custom_chat_template"
OTHER_TEMPLATE = f"change the row, or name another template with {TEMPLATE_KEY}"
_ARGUMENTS_KEY = "data.apply_chat_template_kwargs"
_RESERVED = ("tokenize", "conversation", "messages")
_FOR_PROMPTS = ("add_generation_prompt", "continue_final_message")

ROLES = ("system", "user", "assistant", "tool")
# A template that names one of these roles itself gets it as it is.
_ROLE_MEANT = {"developer": "system"} | dict.fromkeys(
    ("function", "function_response", "ipython", "observation", "tool_response", "tool_results"), "tool"
)
_REASONING_FIELDS = (REASONING, "thinking", "reasoning", "thought")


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


class CallForm(NamedTuple):
    is_flat: bool  # the name and arguments are on the call itself, not under `function`
    has_text_arguments: bool
    no_content: str | None

    def spell(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            function = call["function"]
            if self.has_text_arguments:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            others = {name: value for name, value in call.items() if name != "function"}
            calls.append(others | (function if self.is_flat else {"function": function}))
        return {**message, "content": message["content"] or self.no_content, "tool_calls": calls}


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._shown_fields: dict[str, bool] = {}
        self._read_variables: dict[str, bool] = {}
        self._block_joints: dict[str, tuple[str, bool] | None] = {}

    def role(self, written: str) -> str:
        if written in ROLES or self._template.has_role(written):
            return written
        if written not in _ROLE_MEANT:
            raise UserError(f"the chat template has no role {written!r:.40}; use one of {', '.join(ROLES)}")
        return _ROLE_MEANT[written]

    def spell(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = self._call_form.spell(message)
        elif type(message["content"]) is JsonText and self._encodes_replies:
            message = {**message, "content": json.loads(message["content"])}
        if REASONING in message and self.reasoning_field not in (None, REASONING):
            message = {**message, str(self.reasoning_field): message[REASONING]}
        return message

    def spell_tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a tool as it is written, unless the template can only read it in another form."""
        function = function_of(tool)
        if self._needs_descriptions and "description" not in function:
            tool = _wrapped({**function, "description": ""})
        is_wrapped = function_of(tool) is not tool
        if is_wrapped and not self._takes_wrapped_tools and self._takes_bare_tools:
            return function_of(tool)
        if not is_wrapped and not self._takes_bare_tools:
            return _wrapped(tool)
        return tool

    def attempt_with_calls(self, messages: Sequence[Message]) -> str:
        return self._attempt_with_tools([self.spell(message) for message in messages])

    def shows_field(self, name: str, value: Any) -> bool:
        """Say whether the template reads a field of a message that megaflow itself does not know."""
        if name not in self._shown_fields:
            carrying = [{**message, name: probes.NEXT} for message in (probes.ASKING, probes.ANSWERING)]
            self._shown_fields[name] = probes.NEXT in self._template.attempt(carrying)
        return self._shown_fields[name] or (not isinstance(value, str) and name in self._template.source)

    def reads(self, variable: str, *values: Any) -> bool:
        """Say whether these values of a variable give different prompts."""
        if variable not in self._read_variables:
            options = ({variable: value, "add_generation_prompt": True} for value in values)
            prompts = {self._template.attempt([probes.ASKING], **each) for each in options}
            self._read_variables[variable] = len(prompts) > 1
        return self._read_variables[variable]

    def joined(self, role: str, blocks: Sequence[str]) -> str | None:
        """Return a message's text blocks as the template joins them, or None if it does not show them all."""
        if role not in self._block_joints:
            plain, padded = (self._between_blocks(self.role(role), padding) for padding in ("", " "))
            self._block_joints[role] = None if plain is None or "'text'" in plain else (plain, padded == plain)
        if (learned := self._block_joints[role]) is None:
            return None
        joint, trims = learned
        return joint.join(block.strip() if trims else block for block in blocks)

    def _between_blocks(self, role: str, padding: str) -> str | None:
        blocks = [{"type": "text", "text": text} for text in (probes.ARGUMENT + padding, padding + probes.NEXT)]
        message: Message = {"role": role, "content": blocks}
        messages: dict[str, list[Message]] = {"user": [message], "assistant": [probes.ASKING, message, probes.ASKING]}
        text = self._template.attempt(messages.get(role, [message, probes.ASKING]))
        joint, found, _ = text.partition(probes.ARGUMENT)[2].partition(probes.NEXT)
        return joint if found else None

    @cached_property
    def takes_two_user_turns(self) -> bool:
        """Say whether the user may speak twice in a row."""
        return probes.NEXT in self._template.attempt([probes.ASKING, probes.ASKING_AGAIN])

    @cached_property
    def reasoning_field(self) -> str | None:
        """Return the field of a message from which the template takes reasoning, if it has one."""
        for name in _REASONING_FIELDS:
            reasoned = {**probes.ANSWERING, name: probes.NEXT}
            if probes.NEXT in self._template.attempt([probes.ASKING, reasoned], enable_thinking=True):
                return name
        return None

    @cached_property
    def closing_tag(self) -> str | None:
        """Return the tag at which the template takes reasoning inside a message's text to end, if it has one."""
        return next((tag for tag in REASONING_TAG.findall(self._template.source) if tag[1] == "/"), None)

    @cached_property
    def shows_text_beside_calls(self) -> bool:
        return probes.ANSWER in self.attempt_with_calls([probes.ASKING, probes.calling(content=probes.ANSWER)])

    @property
    def shows_tools(self) -> bool:
        return self._takes_wrapped_tools or self._takes_bare_tools

    @cached_property
    def _call_form(self) -> CallForm:
        forms = [CallForm(*choice) for choice in itertools.product((False, True), (False, True), ("", None))]
        for form in forms:
            text = self._attempt_with_tools([probes.ASKING, form.spell(probes.calling())])
            is_pythons_spelling = f"'{probes.ARGUMENT}'}}" in text  # a template that expects text has printed a dict
            if probes.ARGUMENT in text and not is_pythons_spelling:
                return form
        return forms[0]

    @cached_property
    def _encodes_replies(self) -> bool:
        reply = {**probes.TOOL_REPLY, "content": f'{probes.NEXT}"'}
        return f'{probes.NEXT}\\"' in self.attempt_with_calls([probes.ASKING, probes.calling(), reply])

    @cached_property
    def _takes_wrapped_tools(self) -> bool:
        return self._shows(_wrapped(probes.TOOL))

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return self._shows(probes.TOOL)

    @cached_property
    def _needs_descriptions(self) -> bool:
        undescribed = {name: value for name, value in probes.TOOL.items() if name != "description"}
        return self._takes_wrapped_tools and not self._shows(_wrapped(undescribed))

    def _shows(self, tool: Mapping[str, Any]) -> bool:
        return probes.FUNCTION in self._template.attempt([probes.ASKING], tools=[tool])

    def _attempt_with_tools(self, messages: Sequence[Message]) -> str:
        tools = [self.spell_tool(_wrapped(probes.TOOL))]
        return self._template.attempt(messages, tools=tools) or self._template.attempt(messages)


def is_tools_role(role: str) -> bool:
    return _ROLE_MEANT.get(role, role) == "tool"


def _wrapped(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}
