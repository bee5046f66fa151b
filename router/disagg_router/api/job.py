"""From a request's body to the work that it asks for, checked against the model's limits."""

import secrets
from dataclasses import dataclass

from disagg_core import wire
from disagg_core.errors import Code, RequestError
from disagg_core.worker_status import LoadedModel
from disagg_router.api.bodies import Body, ChatBody, CompletionBody
from disagg_router.api.chat import prepare_chat
from disagg_router.api.prompts import check_ids, encode
from disagg_router.grammar.constraint import Constraint, answer_constraint
from disagg_router.text.reply import Style
from disagg_router.text.vocabulary import Echo, Vocabulary
from disagg_router.workers.placement import Room, context_limit
from disagg_router.workers.prefixes import BlockHashes

MAX_LOGPROBS_HELD = 600_000
"""The most tokens and alternatives in one response, or in the echoes of one stream."""


@dataclass
class Job:
    body: Body
    """This has only the settings. The prompts and the constraint stand for the rest."""
    vocabulary: Vocabulary
    model: LoadedModel
    """As of the request's arrival. A worker must share its tokenizer."""
    prompts: list[list[int]]
    hashes: list[BlockHashes]
    """One for each prompt."""
    echoes: list[Echo]
    seed: int
    stop_tokens: list[int]
    stop_strings: list[str]
    style: Style
    constraint: Constraint | None
    grammar: str | None = None
    """The constraint, once it is compiled."""

    @property
    def chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    def sampling(self, index: int) -> wire.Sampling:
        """With a client's seed, a prompt in a list is answered as it would be alone."""
        body = self.body
        chosen = {
            name: usual if (given := getattr(body, name)) is None else given
            for name, usual in self.model.defaults
        }
        return wire.Sampling(
            **chosen | {"top_k": max(0, chosen["top_k"])},
            seed=self.seed,
            choice=index if body.seed is None else index % body.n,
            logit_bias=body.logit_bias,
            logprobs=body.alternatives,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
        )


def prepare(body: Body, vocabulary: Vocabulary, room: Room) -> Job:
    assert isinstance(body, ChatBody | CompletionBody)
    model, ends, style = room.model, set(room.model.eos_tokens), Style()
    if room.gated:
        _check_for_gate(body)
    constraint = answer_constraint(body.response_format, body.structured_outputs)
    if isinstance(body, ChatBody):
        text, constraint, style = prepare_chat(body, vocabulary, constraint)
        param, given = "messages", [text]
        # A worker of 0.1.0 leaves the tokenizer's own out of its end tokens.
        ends |= {vocabulary.end_of_turn} if vocabulary.end_of_turn is not None else set()
    else:
        param, given = "prompt", body.prompt
    special = body.add_special_tokens
    prompts: list[list[int]] = []
    for prompt in given:
        prompts.append(_tokens(prompt, body, vocabulary, room, param))
        if body.scores_prompt:
            check_logprobs(body, body.n * sum(map(len, prompts)))
    check_ids(list(body.logit_bias), model.vocab_size, "logit_bias")
    check_ids(body.stop_token_ids, model.vocab_size, "stop_token_ids")
    ends = {token for token in ends if token < model.vocab_size and not body.ignore_eos}
    return Job(
        body=body.settings(),
        vocabulary=vocabulary,
        model=model,
        prompts=prompts,
        hashes=[BlockHashes(prompt) for prompt in prompts],
        echoes=[vocabulary.echo(prompt, special=special) for prompt in given] if body.echoes else [],
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop_tokens=[*ends.union(body.stop_token_ids)],
        # The model's own could cut a constrained answer short, and leave it invalid.
        stop_strings=body.stop if "stop" in body.model_fields_set or constraint else model.stop_strings,
        style=style,
        constraint=constraint,
    )


def check_logprobs(body: Body, tokens: int) -> None:
    """Raises if the logprobs of so many tokens are more than the router holds for one response."""
    if body.alternatives is not None and tokens * (1 + body.alternatives) > MAX_LOGPROBS_HELD:
        remedy = "fewer prompts at once" if body.scores_prompt else "a stream"
        problem = (
            f"A response holds at most {MAX_LOGPROBS_HELD} logprobs, and this one has "
            f"{1 + body.alternatives} for each of {tokens} tokens or more. "
            f"Ask for {remedy}, or for fewer alternatives."
        )
        raise RequestError(Code.INVALID_REQUEST, problem, "logprobs")


def _tokens(
    prompt: str | list[int], body: ChatBody | CompletionBody, vocabulary: Vocabulary, room: Room, param: str
) -> list[int]:
    longest = room.model.max_length
    special = body.add_special_tokens
    tokens = encode(prompt, vocabulary, longest, special=special) if isinstance(prompt, str) else prompt
    if tokens is None:
        problem = f"{context_limit(longest)}. The prompt has {len(prompt)} characters, which is too many."
        raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, problem, param)
    if not tokens:
        raise RequestError(Code.INVALID_REQUEST, "The prompt is empty.", param)
    if refusal := room.refusal(len(tokens), body.token_limit or body.min_tokens):
        raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, refusal, param)
    check_ids(tokens, room.model.vocab_size, param)
    return tokens


def _check_for_gate(body: Body) -> None:
    if not body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
        problem = "The fill gate must know that its batch fits, so a request has to give max_tokens."
        raise RequestError(Code.INVALID_REQUEST, problem, "max_tokens")
    if body.scores_prompt:
        problem = "echo with logprobs needs GEN to prefill, which it does not behind a closed fill gate."
        raise RequestError(Code.INVALID_REQUEST, problem, "echo")
