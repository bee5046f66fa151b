"""KV connectors keep blocks beyond a worker's pool. These names are public: see docs/connectors.md."""

from disagg_worker.connectors.interface import Connector, Finished, Load, Save
from disagg_worker.connectors.store import Store

__all__ = ["Connector", "Finished", "Load", "Save", "Store"]
