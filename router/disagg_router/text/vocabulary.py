"""A model's tokenizer and chat template, from the files that a worker hands over."""

import functools
import re
import tempfile
from pathlib import Path
from typing import Any, Self

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from disagg_core.errors import Code, RequestError
from disagg_core.worker_status import TOKENIZER_FILES

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_of_turn: int | None = tokenizer.eos_token_id
        self.longest_token: int = max(map(len, self._backend.get_vocab()))
        # Many decoders treat the start of a text specially, so a token is decoded after another.
        self._anchor = self.encode("a", special=False)[-1:]
        self.piece = functools.cache(self._piece)

    @classmethod
    def load(cls, files: dict[str, str], size: int) -> Self:
        if "tokenizer.json" not in files:
            return cls(_stand_in(size))
        with tempfile.TemporaryDirectory() as folder:
            for name in files.keys() & set(TOKENIZER_FILES):
                Path(folder, name).write_text(files[name], "utf-8")
            return cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))

    def encode(self, text: str, *, special: bool) -> list[int]:
        # Of the ways to encode, this one lets other threads run.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids

    def render(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            problem = "This model has no chat template. Use /v1/completions."
            raise RequestError(Code.INVALID_REQUEST, problem, "messages")
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:  # a template is a program, and these messages are its input
            problem = f"The model's chat template refused the messages: {error!s:.500}"
            raise RequestError(Code.INVALID_REQUEST, problem, "messages") from None

    def spelling(self, token: int) -> bytes:
        """Like `piece`, but a special token has its name."""
        return self.piece(token) or (self._backend.id_to_token(token) or "").encode()

    def opening_piece(self, token: int) -> bytes:
        """Like `piece`, at the start of a text, where some tokenizers drop a space."""
        piece = self.piece(token)
        return piece if self._backend.decode([token]).startswith(" ") else piece.removeprefix(b" ")

    def _piece(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A special token adds nothing."""
        decode = self._backend.decode
        text: str = decode([*self._anchor, token]).removeprefix(decode(self._anchor))
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = self._backend.id_to_token(token)
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(fallback[1])
            if set(name) <= _BYTES.keys():
                return bytes(_BYTES[character] for character in name)
        return text.encode()


def _stand_in(size: int) -> Any:
    """For `randomWeights` with a config alone: text is read byte by byte, and other ids show their number."""
    names = sorted(_BYTES, key=_BYTES.__getitem__) + [f"<{token}>" for token in range(256, size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_PLAIN_TEMPLATE)
