import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.redaction import hide_secrets, scrub


@pytest.mark.parametrize(
    ("spec", "shown"),
    [
        ("https://judge/score?api_key=KEY&v=2", "https://judge/score?api_key=***&v=***"),
        ("http://judge:80?KEY", "http://judge:80?***"),
        ("http://judge/?KEY==&a=b=c;d=KEY", "http://judge/?***&a=***"),
        ("http://judge/a#KEY?b=c", "http://judge/a#***"),
        ("http://me:KEY@[::1]:80/a?to=me@x&key=KEY", "http://***@[::1]:80/a?to=***&key=***"),
        ("http://me:K@EY@judge", "http://***@judge"),
        ("http://me:K/E?Y@judge", "http://***"),
        ("HTTPS://judge?key=KEY", "HTTPS://judge?key=***"),
        (" htp:/judge?key=KEY\n", " htp:/judge?key=***"),
        ("judge:80/a.py?key=KEY.py:f", "judge:80/a.py?key=***"),
        ("me:KEY@judge/score", "***@judge/score"),
    ],
)
def test_a_urls_secrets_are_hidden_however_it_is_mistyped(spec, shown):
    assert hide_secrets(spec) == shown
    assert hide_secrets(shown) == shown


@pytest.mark.parametrize(
    "spec",
    ["math", "a.b:f", "/home/me@lab/c#/why?.py:f", "regex:(?i)http://a?b=(c)#d", "http://judge:80/models/@a/b"],
)
def test_a_spec_without_secrets_stays_as_it_is(spec):
    assert hide_secrets(spec) == spec


@given(st.lists(st.text("a:/?#@&=[]1 "), min_size=2, max_size=2))
def test_no_text_around_a_key_uncovers_it(around):
    shown = hide_secrets(f"http://judge/{around[0]}?key=SECRET{around[1]}")
    assert "SECRET" not in shown
    assert hide_secrets(shown) == shown


@given(st.text("aZ09/+= &%\"'\\<é.*", min_size=1, max_size=12))
def test_an_echo_is_scrubbed_however_it_is_escaped(middle):
    secret = f"sk-{middle}-end"
    echoes = [
        secret,
        quote(secret, safe=""),
        quote_plus(secret).lower(),
        quote(quote(secret)),
        json.dumps(secret)[1:-1].replace("/", "\\/"),
        html.escape(secret),
    ]
    for echo in echoes:
        assert scrub(f"bad key{echo}!", [secret, ""]) == "bad key***!"


def test_a_short_value_is_scrubbed_only_where_it_stands_alone():
    assert scrub("error 422 for v=2 and v%3D2", ["2"]) == "error 422 for v=*** and v%3D***"
