"""Downloads an image, for the user who has asked for that."""

import asyncio

import httpx

from lockstep.rl.images.decoding import MAX_BYTES, TOO_MANY_BYTES, BadImage

DEADLINE = 30.0  # seconds for the whole download, with its redirects


def fetch(url: str) -> bytes:
    """Return the bytes at an HTTP or HTTPS URL. The calling thread must have no event loop."""
    try:
        return asyncio.run(asyncio.wait_for(_download(url), DEADLINE))
    except TimeoutError:
        raise BadImage(f"did not arrive in {DEADLINE:g} s.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadImage(f"cannot be fetched ({str(error) or type(error).__name__}).") from None


async def _download(url: str) -> bytes:
    data = bytearray()
    async with (
        httpx.AsyncClient(follow_redirects=True, timeout=None, headers={"accept-encoding": "identity"}) as client,
        client.stream("GET", url) as response,
    ):
        if not response.is_success:
            raise BadImage(f"cannot be fetched (status {response.status_code}).")
        async for chunk in response.aiter_raw():  # not unpacked, so the limit holds for what is in memory
            data += chunk
            if len(data) > MAX_BYTES:
                raise BadImage(TOO_MANY_BYTES)
    return bytes(data)
