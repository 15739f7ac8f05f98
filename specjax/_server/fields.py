"""The bodies of requests: OpenAI's fields, and the commonest of vLLM's."""

import functools
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from specjax._server.errors import ApiError

MAX_CHOICES = 128  # `n` times the prompts
MAX_TOP_LOGPROBS = 20
_MAX_STOPS, _LONGEST_STOP = 64, 1024

# They cannot change the output.
_IGNORED = {
    *("metadata", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Not implemented, with the value that asks for nothing.
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}

Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {name: x for name, x in given.items() if x is not None} if is_object else given


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # It only pads the events.


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    value: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # It is enforced either way.


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(_Object):
    """What both endpoints take. A sampling field that is None has the server's default."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=_LONGEST_STOP)]],
        Field(max_length=_MAX_STOPS),
        pydantic.BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = pydantic_core.from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object")
        for name in [*_IGNORED, *(n for n, value in _NEUTRAL.items() if given.get(n) == value)]:
            given.pop(name, None)
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as errors:
            first = errors.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError("this field is not implemented", param, code="unsupported_parameter")
        raise ApiError(first["msg"], param)

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        asked = self.response_format
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise ApiError('json_schema goes with the type "json_schema"', "response_format")
        if asked.json_schema is not None:
            return asked.json_schema.value
        return {"type": "object"} if asked.type == "json_object" else None


class TextBody(Body):
    prompt: Any
    max_tokens: Count = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @functools.cached_property
    def prompts(self) -> list[str | list[int]]:
        def is_prompt(value: Any) -> bool:
            return type(value) is str or (type(value) is list and {*map(type, value)} == {int})

        prompts = [self.prompt] if is_prompt(self.prompt) else self.prompt
        if not (isinstance(prompts, list) and prompts and all(map(is_prompt, prompts))):
            raise ApiError("expected a string, a list of token ids, or a list of those", "prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"n times the prompts is past the limit of {MAX_CHOICES}", "prompt")
        return prompts


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send it with the field above

    @property
    def callable_tools(self) -> tuple[list[dict[str, Any]], bool]:
        """The tools that `tool_choice` leaves, and whether one must be called."""
        match self.tool_choice:
            case "none":
                return [], False
            case "auto":
                return self.tools, False
            case "required":
                return self._tools_named([*map(_name_of, self.tools)]), True
            case {"type": "function", "function": {"name": str(name)}}:
                return self._tools_named([name]), True
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
                return self._tools_named([*map(_name_of, tools)]), mode == "required"
        wanted = '"none", "auto", "required", a function or allowed_tools'
        raise ApiError(f"expected {wanted}", "tool_choice")

    @property
    def allows_parallel_calls(self) -> bool:
        is_named = isinstance(self.tool_choice, dict) and "function" in self.tool_choice
        return self.parallel_tool_calls and not is_named

    def _tools_named(self, names: list[str | None]) -> list[dict[str, Any]]:
        wanted = set(names)
        if not wanted or wanted - {*map(_name_of, self.tools)}:
            raise ApiError("it must choose among the functions in tools", "tool_choice")
        return [tool for tool in self.tools if _name_of(tool) in wanted]


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
