"""From a request's body to the work that it asks for, checked against the model's limits."""

import secrets
from dataclasses import dataclass

from disagg_core import wire
from disagg_core.errors import Code, RequestError
from disagg_router.api.bodies import Body, ChatBody, CompletionBody
from disagg_router.text.vocabulary import Vocabulary
from disagg_router.workers.placement import Room


@dataclass(frozen=True)
class Job:
    body: Body
    vocabulary: Vocabulary
    tokenizer: str
    """The identity of the vocabulary, which a worker must share."""
    prompts: list[list[int]]
    seed: int
    stop_tokens: list[int]

    @property
    def chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    def sampling(self, choice: int) -> wire.Sampling:
        body = self.body
        return wire.Sampling(
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(0, body.top_k),
            min_p=body.min_p,
            seed=self.seed,
            choice=choice,
            logit_bias=body.logit_bias,
            logprobs=body.alternatives,
        )


def prepare(body: Body, vocabulary: Vocabulary, room: Room) -> Job:
    model, ends = room.model, set(room.model.eos_tokens)
    if room.gated and not body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
        problem = "The fill gate must know that its batch fits, so a request has to give max_tokens."
        raise RequestError(Code.INVALID_REQUEST, problem, "max_tokens")
    if isinstance(body, ChatBody):
        text = vocabulary.render([message.for_template() for message in body.messages])
        param, prompts = "messages", [_encode(text, vocabulary, room, "messages")]
        if vocabulary.end_of_turn is not None:
            ends.add(vocabulary.end_of_turn)
    else:
        assert isinstance(body, CompletionBody)
        param = "prompt"
        prompts = [_encode(p, vocabulary, room, param) if isinstance(p, str) else p for p in body.prompt]
    for prompt in prompts:
        if not prompt:
            raise RequestError(Code.INVALID_REQUEST, "The prompt is empty.", param)
        if refusal := room.refusal(len(prompt), body.token_limit):
            raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, refusal, param)
        _check_ids(prompt, model.vocab_size, param)
    _check_ids(list(body.logit_bias), model.vocab_size, "logit_bias")
    _check_ids(body.stop_token_ids, model.vocab_size, "stop_token_ids")
    seed = secrets.randbits(63) if body.seed is None else body.seed
    stop_tokens = [*body.stop_token_ids, *(() if body.ignore_eos else ends)]
    return Job(body, vocabulary, model.identity.tokenizer, prompts, seed, stop_tokens)


def _encode(text: str, vocabulary: Vocabulary, room: Room, param: str) -> list[int]:
    longest = room.model.max_length
    if len(text) > longest * vocabulary.longest_token:  # tokenizing megabytes takes seconds
        problem = f"The prompt has {len(text)} characters, far past the model's {longest} tokens."
        raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, problem, param)
    return vocabulary.encode(text, special=param == "prompt")  # a chat template adds its own


def _check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(Code.INVALID_REQUEST, f"{param}: token ids go from 0 to {vocab_size - 1}.", param)
