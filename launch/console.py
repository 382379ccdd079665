"""Where the run's messages go."""

import logging
import re

# What a terminal would obey instead of show: control characters but tab and newline, and changes of direction.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, since rows and responses end up in messages."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Printer(logging.Handler):
    """Looks `sys.stdout` up for each record, because the live progress line replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(self.format(record)), flush=True)


def log_to_stdout() -> None:
    logger = logging.getLogger("lockstep")
    logger.handlers = [_Printer()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logging.getLogger("fla").setLevel(logging.ERROR)  # its advice on Triton is acted on where it matters
