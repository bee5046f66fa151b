"""Every connector must pass these tests. Subclass `Conformance` in a pytest file, and write its `make`."""

import hashlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from disagg_worker.connectors.interface import Access, Buffer, Connector, Load, Save

_TIMEOUT_SECONDS = 10


class Conformance(ABC):
    @abstractmethod
    def make(self) -> Connector:
        """Returns a connector with room for a few megabytes."""

    def test_what_was_saved_is_found_and_loads_unchanged(self) -> None:
        connector = self.make()
        keys = _new_keys(5)
        assert connector.lookup(keys) == 0
        _save(connector, keys)
        assert connector.lookup(keys) == 5
        assert _load(connector, keys[1:]) == dict(enumerate(map(_block, keys[1:])))

    def test_a_lookup_stops_at_the_first_gap(self) -> None:
        connector = self.make()
        keys = _new_keys(4)
        _save(connector, [keys[0], keys[1], keys[3]])
        assert (connector.lookup(keys), connector.lookup(keys[2:]), connector.lookup([])) == (2, 0, 0)

    def test_a_block_that_has_gone_since_its_lookup_is_a_miss(self) -> None:
        connector = self.make()
        keys = _new_keys(2)
        _save(connector, keys[:1])
        assert _load(connector, keys) == {0: _block(keys[0])}

    def test_saving_again_changes_nothing(self) -> None:
        connector = self.make()
        keys = _new_keys(2)
        _save(connector, keys)
        _save(connector, keys)
        assert _load(connector, keys) == dict(enumerate(map(_block, keys)))

    def test_each_of_many_transfers_at_once_finishes_once(self) -> None:
        connector = self.make()
        saves = [Save(f"request-{n % 3}", keys := _new_keys(2), _access(keys, {})) for n in range(12)]
        for save in saves:
            connector.start_save(save)
        _finish(connector, saves)
        assert [connector.lookup(save.keys) for save in saves] == [2] * 12
        assert connector.poll() == []

    def test_an_abort_leaves_nothing_wrong_and_spares_other_requests(self) -> None:
        connector = self.make()
        dropped = _new_keys(8)
        kept = _new_keys(2)
        closed = _access(dropped, {})
        closed.open = False
        aborted = Save("aborted", dropped, closed)
        bystander = Save("bystander", kept, _access(kept, {}))
        connector.start_save(aborted)
        connector.start_save(bystander)
        connector.abort("aborted")
        connector.abort("never seen")
        _finish(connector, [bystander])
        assert (connector.lookup(dropped), connector.lookup(kept)) == (0, 2)


def _new_keys(count: int) -> list[str]:
    return [f"{uuid.uuid4().hex}-{index}" for index in range(count)]


def _block(key: str) -> bytes:
    return hashlib.shake_128(key.encode()).digest(32768)


def _access(keys: Sequence[str], written: dict[int, bytes]) -> Access:
    def put(index: int, data: Buffer) -> None:
        written[index] = bytes(data)

    return Access(lambda index: _block(keys[index]), put)


def _save(connector: Connector, keys: Sequence[str]) -> None:
    save = Save("saving", keys, _access(keys, {}))
    connector.start_save(save)
    _finish(connector, [save])


def _load(connector: Connector, keys: Sequence[str]) -> dict[int, bytes]:
    written: dict[int, bytes] = {}
    load = Load("loading", keys, _access(keys, written))
    connector.start_load(load)
    _finish(connector, [load])
    return dict(written)


def _finish(connector: Connector, transfers: Sequence[Load | Save]) -> None:
    pending = set(transfers)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while pending:
        assert time.monotonic() < deadline, f"poll did not report {len(pending)} transfers in time"
        for transfer, error in connector.poll():
            if transfer.request != "aborted":
                assert transfer in pending, "poll reported a transfer twice"
                assert error is None, error
                pending.remove(transfer)
        time.sleep(0.001)
