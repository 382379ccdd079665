"""Where the run's messages go."""

import logging


class _Printer(logging.Handler):
    """Looks `sys.stdout` up for each record, because the live progress line replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno >= logging.WARNING else "") + self.format(record), flush=True)


def log_to_stdout() -> None:
    for package in ("launch", "rl", "rollout"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Printer()], False
        logger.setLevel(logging.INFO)
    logging.getLogger("fla").setLevel(logging.ERROR)  # its advice on Triton is acted on where it matters
