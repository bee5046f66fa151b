"""Each log record is written as a line of JSON, or as a line of text on a terminal."""

import logging
import os
import sys

from pythonjsonlogger.json import JsonFormatter


def configure(name: str) -> None:
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        label = name.replace("%", "%%")
        handler.setFormatter(logging.Formatter(f"%(asctime)s {label} %(levelname)s %(message)s"))
    else:
        renamed = {"levelname": "level", "exc_info": "traceback"}
        handler.setFormatter(
            JsonFormatter(
                ["levelname", "message"],
                rename_fields=renamed,
                static_fields={"source": name},
                timestamp="time",
            )
        )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package in ("disagg_operator", "disagg_router", "disagg_worker", "__main__"):
        logging.getLogger(package).setLevel(os.environ.get("DISAGG_LOG_LEVEL", "INFO").upper())


def about(response_id: str, label: str | None, tenant: str) -> dict[str, str]:
    """Returns the log fields by which one request is followed across router, CTX and GEN."""
    fields = {"request_id": label or response_id, "response_id": response_id}
    return fields | {"tenant": tenant} if tenant else fields
