"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from pydantic_core import to_json

from disagg_core.errors import Code, RequestError
from disagg_router.api.bodies import DetokenizeBody, TokenizeBody
from disagg_router.api.chat import render
from disagg_router.api.prompts import check_ids, encode
from disagg_router.text.vocabulary import Vocabulary
from disagg_router.workers.placement import Room

ALWAYS_ALLOWED_TOKENS = 2**18  # clients count a text's tokens to learn how much of it to cut


def tokenize(body: TokenizeBody, vocabulary: Vocabulary, room: Room) -> bytes:
    text = render(body, vocabulary, body.tools, {}) if body.prompt is None else body.prompt
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    param = "messages" if body.messages else "prompt"
    tokens = encode(text, vocabulary, _most_tokens(room), special=special)
    if tokens is None:
        problem = f"The text is too long to tokenize: the limit is {_most_tokens(room)} tokens."
        raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, problem, param)
    names = [vocabulary.name(token) for token in tokens] if body.return_token_strs else None
    return to_json(
        {"count": len(tokens), "max_model_len": room.model.max_length, "tokens": tokens, "token_strs": names}
    )


def detokenize(body: DetokenizeBody, vocabulary: Vocabulary, room: Room) -> bytes:
    if len(body.tokens) > _most_tokens(room):
        problem = f"tokens: there are {len(body.tokens)}, and the limit is {_most_tokens(room)}."
        raise RequestError(Code.INVALID_REQUEST, problem, "tokens")
    check_ids(body.tokens, room.model.vocab_size, "tokens")
    return to_json({"prompt": vocabulary.decode(body.tokens)})


def _most_tokens(room: Room) -> int:
    return max(room.model.max_length, ALWAYS_ALLOWED_TOKENS)
