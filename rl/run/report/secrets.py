"""Hides the keys of URLs within a longer text. A run of format 1 stored its reward's whole URL in each failure."""

import re

from lockstep.rl.redaction import hide_secrets, query_values, scrub

URL = re.compile(r"""https?://\S*[^\s'"),.;:]""", re.IGNORECASE)  # without the punctuation that may follow it
KEY_LENGTH = 8  # a value of so many characters may be a key, whatever its name


def without_secrets(text: str) -> str:
    """Hides the secrets of each URL in the text, also where the text repeats them, as a service's reply may."""
    secrets = set[str]()
    for url in URL.findall(text):
        secrets.update(query_values(url, only_credentials=True))
        secrets.update(value for value in query_values(url) if len(value) >= KEY_LENGTH)
    return scrub(URL.sub(lambda url: hide_secrets(url[0]), text), secrets)
