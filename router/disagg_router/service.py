"""What all requests share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request

from disagg_core.credentials import is_authorized
from disagg_core.errors import Code, RequestError
from disagg_router.api.bodies import Body
from disagg_router.api.parsing import Parsed
from disagg_router.body_budget import SMALL_BODY_BYTES, BodyBudget
from disagg_router.grammar.compiler import Compiler
from disagg_router.lane import Lane
from disagg_router.metrics import Metrics
from disagg_router.text.vocabulary import Vocabulary
from disagg_router.workers.dispatcher import Dispatcher
from disagg_router.workers.placement import Room

if TYPE_CHECKING:
    from disagg_router.exchange import Exchange

B = TypeVar("B", bound=Parsed)
T = TypeVar("T")
Run = Callable[..., Awaitable[Any]]

_INLINE_BYTES = 4096  # tokenizing more would hold up other streams
_LEAST_WAIT_SECONDS = 10  # a queue timeout of 0 means no wait for a GEN, and this work takes turns even so


class Service:
    def __init__(self, dispatcher: Dispatcher, api_keys: list[str]) -> None:
        """`api_keys` is empty if none is needed."""
        timeout = max(dispatcher.settings.queue_timeout, _LEAST_WAIT_SECONDS)
        self.dispatcher = dispatcher
        self.leaving = False
        self.metrics = Metrics()
        self.compiler = Compiler(timeout)
        self.bodies = BodyBudget()
        self.exchanges: set[Exchange] = set()
        self._api_keys = api_keys
        self._small = _Thread(Lane("be read", timeout))
        self._large = _Thread(Lane("be read, behind other large ones", timeout))
        self._shaping = ThreadPoolExecutor(1, "responses")

    @property
    def preparing(self) -> int:
        """The number of requests that wait to be tokenized, or to have their grammars compiled."""
        return self._small.lane.waiting + self._large.lane.waiting + self.compiler.waiting

    def authorize(self, request: Request) -> None:
        if self._api_keys and not is_authorized(request.headers.get("authorization", ""), self._api_keys):
            problem = "The API key is missing or wrong. Send it as the header `Authorization: Bearer KEY`."
            raise RequestError(Code.INVALID_API_KEY, problem)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self.dispatcher.settings.served_name):
            problem = f"The model {name!r:.200} is not served here. {served!r} is."
            raise RequestError(Code.MODEL_NOT_FOUND, problem, "model")

    async def shape(self, function: Callable[..., T], *arguments: Any) -> T:
        """A large response is shaped on a thread, so that other clients' streams and the heartbeats go on."""
        return await asyncio.get_running_loop().run_in_executor(self._shaping, function, *arguments)

    async def work_on(self, raw: bytes, kind: type[B], work: Callable[[B, Vocabulary, Room], T]) -> T:
        """Parsing and working are one turn, so that only one large body is unpacked at a time."""
        async with self._turn(len(raw)) as run:
            body = await run(kind.parse, raw)
            self.check_model(body.model)
            room = self.dispatcher.room()
            if isinstance(body, Body):
                self.dispatcher.check_space(body.n)  # before the work of tokenizing
            vocabulary = self.dispatcher.pool.vocabularies.loaded[room.model.vocabulary_key]
            result: T = await run(work, body, vocabulary, room)
            return result

    @contextlib.asynccontextmanager
    async def _turn(self, size: int) -> AsyncIterator[Run]:
        if size <= _INLINE_BYTES:
            yield _inline
            return
        thread = self._small if size <= SMALL_BODY_BYTES else self._large
        async with thread.lane.turn(size):
            yield thread.run


class _Thread:
    """This is apart from the default executor, which DNS must not have to queue for."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._executor = ThreadPoolExecutor(1, "tokenize")

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)


async def _inline(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)
