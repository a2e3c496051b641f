"""The classes and the decorator that verl's tools are written with."""

import inspect
import json
import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict

SCHEMA_ATTRIBUTE = "megaflow_tool_schema"  # which `function_tool` gives a function
VERLS_ATTRIBUTE = "megaflow_tool_is_verls"  # says that the function may return verl's pair of a reply and a reward


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Open):
    type: Any = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Open):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Open):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Open):
    type: str = "function"
    function: OpenAIFunctionSchema


class OpenAIFunctionParsedSchema(BaseModel):
    name: str
    arguments: str  # in JSON


class OpenAIFunctionCallSchema(BaseModel):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_openai_function_parsed_schema(
        cls, parsed_schema: OpenAIFunctionParsedSchema
    ) -> tuple["OpenAIFunctionCallSchema", bool]:
        """Return the call, and whether its arguments could not be read. Then it has none."""
        try:
            return cls(name=parsed_schema.name, arguments=json.loads(parsed_schema.arguments)), False
        except ValueError:
            return cls(name=parsed_schema.name, arguments={}), True


class OpenAIFunctionToolCall(BaseModel):
    id: str
    type: str = "function"
    function: OpenAIFunctionCallSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    def __init__(self, config: Any, tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema: Any = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no schema: give it a tool_schema, or a method get_openai_tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return getattr(self, "tool_schema", None)

    async def create(self, instance_id: str | None = None, **options: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method execute")

    async def calc_reward(self, instance_id: str, **options: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **options: Any) -> None:
        pass


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Mark a function as a tool that was written for verl."""
    return tool_marker(name, schema, is_for_verl=True)


def tool_marker(name: Any, schema: Any, is_for_verl: bool) -> Any:
    """Return the decorator that marks a function as a tool, or the marked function if `name` is one."""

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        from transformers.utils import get_json_schema

        described = as_plain_schema(schema) if schema else get_json_schema(function)
        described["function"].pop("return", None)
        if isinstance(name, str):
            described["function"]["name"] = name
        setattr(function, SCHEMA_ATTRIBUTE, described)
        setattr(function, VERLS_ATTRIBUTE, is_for_verl)
        return function

    return mark(name) if inspect.isroutine(name) else mark


def as_plain_schema(schema: Any) -> dict[str, Any]:
    """Return a tool's schema as a new dict in OpenAI's form, with only what its author wrote."""
    written = schema.model_dump(exclude_unset=True, exclude_none=True) if isinstance(schema, BaseModel) else schema
    return {"type": "function", "function": dict(written.get("function", written))}
