"""The process that calls wandb. Its arguments are its connection to the run, and the run's process id."""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from lockstep.rl.run.tracking.messages import Failure, Request
from lockstep.rl.run.tracking.scratch import Scratch


def main(connection: Connection, parent: int) -> None:
    request: Request = connection.recv()
    threading.Thread(target=_exit_with, args=[parent, request.scratch], daemon=True).start()
    try:
        sys.argv = request.command  # wandb shows it as the run's command
        request.scratch.use()
        connection.send(_record(connection, request, parent))
    except ImportError as error:
        connection.send(Failure(str(error)))
    finally:
        request.scratch.remove()
        os._exit(0)  # wandb's exit hooks would wait for the server


def _record(connection: Connection, request: Request, parent: int) -> Failure | None:
    """Says when wandb is loaded and when it has started, and then logs rows until the run's exit code comes."""
    from lockstep.rl.run.tracking.wandb_run import (  # importing wandb already makes temporary folders
        WandbRun,
        is_mistake,
    )

    try:
        connection.send(None)
        run = WandbRun(request, parent)
        connection.send(None)
        while isinstance(message := connection.recv(), dict):
            run.log(message)
        run.finish(exit_code=message)
    except Exception as error:
        return Failure(" ".join(str(error).split()) or type(error).__name__, is_mistake(error))
    return None


def _exit_with(parent: int, scratch: Scratch) -> None:
    """Ends this process when the run's has died. wandb's service in turn exits with this one."""
    while os.getppid() == parent:
        time.sleep(0.5)
    scratch.remove()
    os._exit(1)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), int(sys.argv[2]))
