"""How much a client may ask of the server."""

from dataclasses import dataclass

from lockstep.rl.memory.units import MIB

MAX_CHOICES = 128  # of one request: n for each of its prompts
MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_STRICT_SCHEMAS = 131072  # characters of all of a request's, since checking them holds up other requests
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256  # characters
MAX_IMAGES = 256
MAX_REQUEST_PIXELS = 512_000_000  # of all its images, before they are scaled down
TEXT_REQUEST_BYTES = 4 * MIB
IMAGE_REQUEST_BYTES = 64 * MIB


@dataclass(frozen=True)
class Limits:
    max_request_bytes: int = TEXT_REQUEST_BYTES
    max_open_requests: int = 1024  # a request counts once for each of its choices, or for each 4 MiB if that is more
    client_timeout: float = 60.0  # the seconds for which a client may keep the server waiting

    @property
    def max_connections(self) -> int:
        """Clients keep idle connections, and one that is over the limit needs another to be told so."""
        return 4 * self.max_open_requests
