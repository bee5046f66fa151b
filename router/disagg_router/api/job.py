"""From a request's body to the work that it asks for, checked against the model's limits."""

import secrets
from dataclasses import dataclass

from disagg_core import wire
from disagg_core.errors import Code, RequestError
from disagg_core.worker_status import LoadedModel
from disagg_router.api.bodies import Body, ChatBody, CompletionBody
from disagg_router.api.chat import prepare_chat
from disagg_router.grammar.constraint import Constraint, answer_constraint
from disagg_router.text.reply import Style
from disagg_router.text.vocabulary import Echo, Vocabulary
from disagg_router.workers.placement import Room
from disagg_router.workers.prefixes import BlockHashes


@dataclass
class Job:
    body: Body
    vocabulary: Vocabulary
    model: LoadedModel
    """As of the request's arrival. A worker must share its tokenizer."""
    prompts: list[list[int]]
    hashes: list[BlockHashes]
    """One for each prompt."""
    echoes: list[Echo]
    seed: int
    stop_tokens: list[int]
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
        ends |= {vocabulary.end_of_turn} if vocabulary.end_of_turn is not None else set()
    else:
        param, given = "prompt", body.prompt
    special = body.add_special_tokens
    prompts = [
        encode(p, vocabulary, model, param, special=special) if isinstance(p, str) else p for p in given
    ]
    for prompt in prompts:
        if not prompt:
            raise RequestError(Code.INVALID_REQUEST, "The prompt is empty.", param)
        if refusal := room.refusal(len(prompt), body.token_limit or body.min_tokens):
            raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, refusal, param)
        check_ids(prompt, model.vocab_size, param)
    check_ids(list(body.logit_bias), model.vocab_size, "logit_bias")
    check_ids(body.stop_token_ids, model.vocab_size, "stop_token_ids")
    ends = {token for token in ends if token < model.vocab_size and not body.ignore_eos}
    return Job(
        body=body,
        vocabulary=vocabulary,
        model=model,
        prompts=prompts,
        hashes=[BlockHashes(prompt) for prompt in prompts],
        echoes=[vocabulary.echo(prompt, special=special) for prompt in given] if body.echoes else [],
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop_tokens=[*ends.union(body.stop_token_ids)],
        style=style,
        constraint=constraint,
    )


def encode(text: str, vocabulary: Vocabulary, model: LoadedModel, param: str, *, special: bool) -> list[int]:
    if len(text) > model.max_length * vocabulary.longest_token:  # tokenizing megabytes takes seconds
        problem = f"The prompt has {len(text)} characters, far past the model's {model.max_length} tokens."
        raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, problem, param)
    return vocabulary.encode(text, special=special)


def check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(Code.INVALID_REQUEST, f"{param}: token ids go from 0 to {vocab_size - 1}.", param)


def _check_for_gate(body: Body) -> None:
    if not body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
        problem = "The fill gate must know that its batch fits, so a request has to give max_tokens."
        raise RequestError(Code.INVALID_REQUEST, problem, "max_tokens")
    if body.scores_prompt:
        problem = "echo with logprobs needs GEN to prefill, which it does not behind a closed fill gate."
        raise RequestError(Code.INVALID_REQUEST, problem, "echo")
