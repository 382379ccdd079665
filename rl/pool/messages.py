"""What passes between the driver and a worker: pickled `(kind, call's number, body)` after its length."""

import pickle
import struct
from enum import Enum, auto
from typing import Any

LENGTH = struct.Struct("!Q")
KILLED_BY = 128  # a worker's exit status is this plus the signal that killed it, as in a shell


class Kind(Enum):
    # To the worker
    IMPORTS = auto()  # where the user's code is, and its text
    CALL = auto()
    CANCEL = auto()
    # To the driver
    STARTED = auto()  # the imports are over
    AWAITING = auto()  # the call has yielded to the event loop, so the worker can take another
    BEAT = auto()  # the event loop has been free for this many seconds more
    RETURNED = auto()
    RAISED = auto()


type Message = tuple[Kind, int, Any]


def encode(kind: Kind, number: int = -1, body: Any = None) -> bytes:
    data = pickle.dumps((kind, number, body))
    return LENGTH.pack(len(data)) + data


def take_messages(received: bytearray) -> list[Message]:
    """Removes the whole messages from the start of `received`."""
    messages = []
    while len(received) >= LENGTH.size and len(received) >= (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
        messages.append(pickle.loads(received[LENGTH.size : end]))
        del received[:end]
    return messages
