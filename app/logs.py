"""Logs as one JSON object a line, with no line per bin and none of users' data."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime

REPEAT_AFTER_S = 10

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}
# Libraries quote the values that they choke on, as a list, an array or bytes.
_VALUES = re.compile(r"(\[\s*[-\d\[]|\bb['\"]).*", re.DOTALL)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info and (error := record.exc_info[1]):
            entry["exception"] = f"{type(error).__name__}: {_VALUES.sub('...', str(error))[:300]}"
            entry["traceback"] = "".join(traceback.format_tb(error.__traceback__))
        return json.dumps(entry, default=str)


class Repeats(logging.Filter):
    """A fault that every bin meets is logged once in a while, with the number of lines `held_back`."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple[object, ...], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind = record.pathname, record.lineno, record.exc_info and record.exc_info[0]
        since, held_back = self._seen.get(kind, (0.0, 0))
        if 0 <= record.created - since < REPEAT_AFTER_S:
            self._seen[kind] = since, held_back + 1
            return False
        self._seen[kind] = record.created, 0
        if held_back:
            record.held_back = held_back
        return True


def configure_logs(whole_process: bool = False) -> None:
    """Send the service's logs to standard error; with `whole_process`, uvicorn's and all warnings too."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    handler.addFilter(Repeats())
    for name in ("app", "models", "uvicorn") if whole_process else ("app", "models"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    if whole_process:
        logging.captureWarnings(True)
        logging.getLogger().handlers = [handler]
    # It quotes the bytes of a damaged form, which the client is told of anyway.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # However uvicorn was started: its access log has a line per bin, and subject ids in its queries.
    logging.getLogger("uvicorn.access").disabled = True
