"""From a chat request to its prompt, its constraint, and how its reply is to be read."""

from typing import NamedTuple

from disagg_core.errors import Code, RequestError
from disagg_core.record import Json
from disagg_router.api import json_text
from disagg_router.api.bodies import ChatBody, Conversation
from disagg_router.api.parts import NamedTool, Tool
from disagg_router.grammar.constraint import Constraint, call_constraint
from disagg_router.text.reply import OPEN_THOUGHT, Style
from disagg_router.text.vocabulary import Vocabulary


class Chat(NamedTuple):
    text: str
    constraint: Constraint | None
    style: Style


def render(body: Conversation, vocabulary: Vocabulary, tools: list[Tool], defaults: Json) -> str:
    continues, prompts = body.continue_final_message, body.add_generation_prompt
    arguments = [call.function.arguments for message in body.messages for call in message.tool_calls]
    try:
        json_text.check_items(*(text.encode() for text in arguments if isinstance(text, str)))
    except json_text.TooManyItems as error:
        problem = f"The JSON in the arguments of the tool calls is too large: {error}."
        raise RequestError(Code.INVALID_REQUEST, problem, "messages") from None
    return vocabulary.template.render(
        [message.for_template() for message in body.messages],
        [tool.for_template() for tool in tools],
        defaults | body.chat_template_kwargs,
        add_generation_prompt=not continues if prompts is None else prompts,
        continue_final_message=continues,
    )


def prepare_chat(body: ChatBody, vocabulary: Vocabulary, answer: Constraint | None) -> Chat:
    template, functions, forced = vocabulary.template, body.functions, body.forces_call
    # A grammar binds from the first token, which leaves no room for a thought.
    bound = forced or answer is not None
    text = render(
        body, vocabulary, body.tools if functions else [], {"enable_thinking": False} if bound else {}
    )
    style, constraint = Style(), answer
    if functions:
        if not (template.calls or forced):
            problem = (
                "tool_choice auto reads calls in the Hermes, Qwen and Llama 3 formats, and this model's "
                "template has another. Use required, or name a function."
            )
            raise RequestError(Code.INVALID_REQUEST, problem, "tool_choice")
        if answer and answer.syntax != "json" and not forced:
            raise RequestError(
                Code.INVALID_GRAMMAR, "With tools, only a JSON answer can be enforced.", answer.param
            )
        form = template.calls or "bare"
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
        style = Style(
            calls=form, functions=frozenset(function.name for function in functions), several=several
        )
        if bound or any(function.strict for function in functions):
            token_of = vocabulary.added_tokens.get
            constraint = call_constraint(
                functions, form, token_of, forced=forced, several=several, answer=answer
            )
    if template.thinks and not bound:
        style = style._replace(thinks="already" if text.rstrip().endswith(OPEN_THOUGHT) else "may")
    return Chat(text, constraint, style)
