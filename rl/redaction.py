"""Keeps the secrets in a reward's URL out of all that is saved or shown. Imports nothing heavy."""

import re
from collections.abc import Iterable
from html import escape
from urllib.parse import unquote

MARKER = "***"
FILE_SPEC = re.compile(r"(?!.*\?.*=).*\.py(:[\w.]*)?")
URL = re.compile(
    r"(?P<scheme>[^/?#@]*:/+)?(?P<user>[^/?#]*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)"
    r"(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?",
    re.DOTALL,
)
HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
CREDENTIAL_NAME = re.compile(r"key|token|secret|pass|auth|sig|cred|^$", re.IGNORECASE)
SHORT = 6  # a value with fewer characters, such as the 2 of `v=2`, is only hidden where it stands alone


def looks_like_url(spec: str) -> bool:
    """Whether a --reward is meant as a URL, even if its scheme is mistyped or missing."""
    if spec.startswith("regex:"):
        return False
    return "://" in spec or (any(mark in spec for mark in "?#@") and not FILE_SPEC.fullmatch(spec))


def hide_secrets(spec: str) -> str:
    """Replaces a URL's query values, fragment and user info by a marker. Any other --reward stays as it is."""
    if not looks_like_url(spec):
        return spec
    parts = _split(spec)
    shown = parts["scheme"] or ""
    if "@" in spec and not HOST_AND_PORT.fullmatch(parts["host"]):
        return shown + MARKER  # a password with one of / ? # in it, whose end cannot be told
    if parts["user"]:
        shown += f"{MARKER}@"
    shown += parts["host"] + parts["path"]
    if parts["query"]:
        shown += "?" + "&".join(f"{name}={MARKER}" if name else MARKER for name, _ in _items(parts["query"]))
    if parts["fragment"]:
        shown += f"#{MARKER}"
    return shown


def has_hidden_secrets(url: str) -> bool:
    """Whether a secret that the service needs has been replaced by the marker."""
    return MARKER in query_values(url)


def query_values(url: str, only_credentials: bool = False) -> list[str]:
    """The values in a URL's query, or only those whose names say that they are credentials."""
    items = _items(_split(url)["query"] or "")
    return [unquote(value) for name, value in items if not only_credentials or CREDENTIAL_NAME.search(name)]


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Replaces each secret in `text` by the marker, also where it is escaped for a URL, JSON or HTML."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        pattern = "".join(map(_spellings, secret))
        if len(secret) < SHORT:
            pattern = rf"(?:(?<![^\W_])|(?<=%[0-9a-f]{{2}})){pattern}(?![^\W_])"
        text = re.sub(pattern, MARKER, text, flags=re.IGNORECASE)
    return text


def _split(url: str) -> re.Match[str]:
    """Splits any text as a URL. `urlsplit` refuses some, with errors that quote them."""
    parts = URL.fullmatch(url)
    assert parts is not None
    return parts


def _items(query: str) -> list[tuple[str, str]]:
    """The names and values in a query. A bare key, perhaps with base64's padding, is a value without a name."""
    items = []
    for item in query.split("&"):
        name, _, value = item.partition("=")
        items.append((name, value) if value.strip("=") else ("", item))
    return items


def _spellings(character: str) -> str:
    """A pattern for the ways in which a reply may write one character."""
    if character in " +":
        return r"(?:[ +]|%(?:25)*2[0b]|\\u002b|&#43;|&#x2b;)"
    code = ord(character)
    in_url = "".join(f"%(?:25)*{byte:02x}" for byte in character.encode(errors="replace"))
    if character.isascii() and character.isalnum():
        return f"(?:{character}|{in_url})"
    spellings = {character, f"\\{character}", f"\\u{code:04x}", escape(character), f"&#{code};", f"&#x{code:x};"}
    longest_first = sorted(spellings, key=len, reverse=True)
    return f"(?:{in_url}|{'|'.join(map(re.escape, longest_first))})"
