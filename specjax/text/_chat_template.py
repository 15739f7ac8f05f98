"""Finds a checkpoint's chat templates, and renders the text that transformers would give."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from specjax._checkpoint.files import Checkpoint
from specjax.text._messages import Message, parse_messages, parse_tools, rewrite_calls
from specjax.text._sandbox import Template, TemplateTimeout
from specjax.text._special_tokens import named_tokens, read_tokenizer_config
from specjax.text._tool_formats import HERMES, ToolFormat, detect_format, write_hermes

# Put into a message to find where, or whether, the template writes it.
_MARKER = "SPECJAX_MARKER"
# Some templates compare each message with every other, so a longer chat gets more time.
_SECONDS, _SECONDS_A_MESSAGE = 2, 0.01


class ChatTemplate:
    """`for_tools` gives the source of the template named "tool_use", if there is one."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        for_tools: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._default, self._special_tokens = Template(source), special_tokens
        self._read_for_tools = for_tools

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """The checkpoint's template, or None if it has none, as base models do not."""
        config = read_tokenizer_config(checkpoint)
        if not (source := _find(checkpoint, config, "default")):
            if unknown := checkpoint.undetermined & {
                "chat_template.jinja",
                "tokenizer_config.json",
            }:
                warnings.warn(
                    f"{checkpoint.name} may have a chat template in {min(unknown)}, which is not in"
                    " the cache, and the hub cannot be asked for it",
                    stacklevel=4,
                )
            return None
        return cls(source, named_tokens(config), lambda: _find(checkpoint, config, "tool_use"))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The conversation, ending where the assistant's answer begins or goes on."""
        chat, tools = parse_messages(messages), parse_tools(tools)
        template = self._default if tools is None else self._for_tools
        if tools and "tools" not in template.variables:
            raise ValueError("the chat template does not use tools, so the model would see none")
        variables = {"tools": tools, "add_generation_prompt": not continue_final_message}
        variables |= _parse_kwargs(chat_template_kwargs, template)
        if "developer" not in template.source:  # OpenAI's newer name for the system's role
            chat = [m | {"role": "system"} if m["role"] == "developer" else m for m in chat]
        render = functools.partial(self._render, template, variables)
        fitted = _fit_tool_calls(render, chat, detect_format(template.source))
        return _render_unfinished(render, fitted) if continue_final_message else render(fitted)

    @property
    def tool_format(self) -> ToolFormat | None:
        return detect_format(self._for_tools.source)

    @functools.cached_property
    def end_of_turn(self) -> str:
        """What the template writes after an answer; empty if it will not show that."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
        try:
            text = self._render(self._default, {"add_generation_prompt": False}, chat)
        except ValueError:
            return ""
        return text.partition(_MARKER)[2]

    @functools.cached_property
    def _for_tools(self) -> Template:
        """Read on first use, since looking for its file may need the hub."""
        return Template(source) if (source := self._read_for_tools()) else self._default

    def _render(self, template: Template, variables: dict[str, Any], chat: list[Any]) -> str:
        defaults = {**self._special_tokens, "tools": None, "documents": None}
        seconds = _SECONDS + _SECONDS_A_MESSAGE * len(chat)
        return template.render(defaults | variables | {"messages": chat}, seconds)


def _find(checkpoint: Checkpoint, config: Mapping[str, Any], name: str) -> str | None:
    """The source of a named template, from the first place that has it."""
    own = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
    if path := checkpoint.file(f"{own}.jinja"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not valid UTF-8") from None
    # The last two are where a model with a vision tower has it, saved with its processor.
    for filename in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        values = config if filename == "tokenizer_config.json" else checkpoint.json(filename)
        if (saved := (values or {}).get("chat_template")) not in (None, ""):
            return _by_name(saved, f"the chat_template in {filename} of {checkpoint.name}").get(
                name
            )
    return None


def _by_name(saved: Any, where: str) -> dict[str, str]:
    templates = {"default": saved} if isinstance(saved, str) else saved
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        templates = {str(entry.get("name")): entry.get("template") for entry in saved}
    if not (isinstance(templates, dict) and all(isinstance(t, str) for t in templates.values())):
        raise ValueError(
            f'{where} must be a string or a list of {{"name": ..., "template": ...}},'
            f" got {saved!r:.60}"
        )
    if templates and "default" not in templates:
        raise ValueError(f'{where} has none named "default", only {", ".join(templates)}')
    return templates


def _parse_kwargs(kwargs: Any, template: Template) -> dict[str, Any]:
    if kwargs is None:
        return {}
    if not (isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)):
        raise TypeError(f"chat_template_kwargs must be a dict of variables, got {kwargs!r:.80}")
    for name in ("messages", "tools", "continue_final_message"):
        if name in kwargs:
            raise ValueError(f"{name} is an argument of its own, not one of chat_template_kwargs")
    # Not an error: clients send the same options, such as enable_thinking, to every model.
    if unused := [name for name in kwargs if name not in template.variables]:
        warnings.warn(f"the chat template does not use {', '.join(unused):.200}", stacklevel=4)
    return dict(kwargs)


def _fit_tool_calls(
    render: Callable[[list[Message]], str], chat: list[Any], tool_format: ToolFormat | None
) -> list[Message]:
    """Puts earlier tool calls in the form that this template writes out.

    Most want arguments as an object and content as a string. DeepSeek's want JSON text, and skip
    the calls of a message whose content is not null. SmolLM3's reads only the content.
    """
    if not any("tool_calls" in message for message in chat):
        return chat
    for null_content, parse in itertools.product((False, True), (True, False)):
        form = functools.partial(rewrite_calls, chat, null_content=null_content, parse=parse)
        try:
            if _MARKER in render(form(name=_MARKER)):
                return form()
        except TemplateTimeout:
            raise
        except ValueError:
            continue
    chat = rewrite_calls(chat, null_content=False, parse=True)
    if tool_format is HERMES:
        return [*map(_with_calls_in_content, chat)]
    render(chat)  # An error says more than the warning would.
    warnings.warn("the chat template leaves out the messages' tool_calls", stacklevel=4)
    return chat


def _with_calls_in_content(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    parts = [str(message["content"]), *map(write_hermes, message["tool_calls"])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _render_unfinished(render: Callable[[list[Message]], str], chat: list[Message]) -> str:
    """The conversation, cut where the last message's content ends."""
    *earlier, last = chat
    if not isinstance(last["content"], str) or "tool_calls" in last:
        raise ValueError("continue_final_message needs a last message of text, with no tool_calls")
    marked = {**last, "content": f"{last['content']}{_MARKER} "}
    text, found, rest = render([*earlier, marked]).rpartition(_MARKER)
    if not found:
        raise ValueError("continue_final_message is set, but the chat template drops that message")
    # A template that trimmed the space after the marker would have trimmed the content too.
    return text if rest.startswith(" ") else text.rstrip()
