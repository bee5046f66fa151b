"""A model's chat template, which transformers runs in Jinja's sandbox, and what it tells of the model."""

import inspect
import json
import re
from typing import Any

from disagg_core.errors import Code, RequestError
from disagg_core.record import Json
from disagg_router.text.reply import CLOSE_CALL, CLOSE_THOUGHT, OPEN_CALL, CallFormat

_TOOL_GUIDE = (
    "You can call these functions:\n{tools}\n\nTo call one, reply with\n"
    + f'{OPEN_CALL}\n{{{{"name": "the function", "arguments": {{{{...}}}}}}}}\n{CLOSE_CALL}'
)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        # Of several templates, transformers takes `tool_use` for a request with tools.
        given = tokenizer.chat_template or ""
        usual = given.get("default", "") if isinstance(given, dict) else given
        source: Any = given.get("tool_use", usual) if isinstance(given, dict) else given
        self._tokenizer = tokenizer
        self._knows_tools = _has_tools(source)
        self._usual_knows_calls = _has_tools(usual) or "tool_calls" in usual
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self.thinks = CLOSE_THOUGHT in usual + source or CLOSE_THOUGHT in tokenizer.get_added_vocab()
        self.calls: CallFormat | None = None
        """None if the model writes its calls in a format that the router cannot read."""
        if not self._knows_tools or (OPEN_CALL in source and not re.search("<function=|<arg_key>", source)):
            self.calls = "tagged"
        elif re.search(r'"parameters\\?"|<\|python_tag\|>', source) and "[TOOL_CALLS]" not in source:
            self.calls = "bare"

    def render(self, messages: list[Json], tools: list[Json], variables: Json, **options: bool) -> str:
        """A template that would drop tools or calls gets them as text."""
        if not self._tokenizer.chat_template:
            raise RequestError(
                Code.INVALID_REQUEST, "This model has no chat template. Use /v1/completions.", "messages"
            )
        if taken := sorted(self._reserved & variables.keys()):
            problem = f"chat_template_kwargs is for the template's own variables, and {taken[0]} is not one."
            raise RequestError(Code.INVALID_REQUEST, problem, "chat_template_kwargs")
        if not (self._usual_knows_calls or (tools and self._knows_tools)):
            messages = list(map(_as_plain_text, messages))
        if tools and not self._knows_tools:
            messages, tools = _with_guide(messages, tools), []
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools or None, tokenize=False, **options, **variables
                )
            )
        except Exception as error:  # a template is a program, and these messages are its input
            problem = f"The model's chat template refused the messages: {error!s:.500}"
            raise RequestError(Code.INVALID_REQUEST, problem, "messages") from None


def _has_tools(source: str) -> bool:
    return bool(re.search(r"\btools\b", source))


def _as_plain_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [
        f"{OPEN_CALL}\n{_json(call['function'])}\n{CLOSE_CALL}" for call in message.get("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_guide(messages: list[Json], tools: list[Json]) -> list[Json]:
    guide = _TOOL_GUIDE.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{guide}"}, *messages[1:]]
    return [{"role": "system", "content": guide}, *messages]


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
