"""One JSON object a line, on stderr."""

import json
import logging
from datetime import UTC, datetime

_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "taskName"}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        line.update((key, value) for key, value in vars(record).items() if key not in _BUILT_IN)
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging(verbosity: int) -> None:
    """`verbosity` is on the scale of Kubernetes, where 4 is usual. `extra=` adds fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    level = logging.DEBUG if verbosity >= 6 else logging.INFO
    logging.basicConfig(level=level, handlers=[handler], force=True)
    for library in ("urllib3", "grpc"):
        logging.getLogger(library).setLevel(logging.ERROR)
