import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl.errors import UserError
from rl.pool import Pool
from rl.rewards import service
from rl.rewards.scoring import Scorer
from tests.rl.rewards.common import sample, score


class Judge(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn. A status of None drops the connection."""

    def do_POST(self):
        self.server.requests.append((self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        status, text = self.server.replies.pop(0)
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(service, "PAUSES", (0.01, 0.01, 0.01))
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/score"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_service_gets_miles_fields_and_the_token(judge, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_REWARD_TOKEN", "made-up")
    judge.replies = [(200, "0.5")]
    with Pool(1, 60.0) as pool:
        assert score(judge.url, pool, sample("a</think>é")).reward == 0.5
    [(headers, body)] = judge.requests
    assert headers["Authorization"] == "Bearer made-up"
    assert body == {"prompt": "assistant\n", "response": "a</think>é", "label": "42", "metadata": {"k": 2}}


@pytest.mark.parametrize(
    ("replies", "reward", "parts"),
    [
        ([(200, '{"a": 1, "b": 0.5}')], 1.5, {"a": 1, "b": 0.5}),
        ([(200, '{"reward": 1, "acc": true, "why": "fine"}')], 1, {"acc": 1}),
        ([(503, ""), (None, ""), (429, ""), (200, "1")], 1, {}),
    ],
)
def test_a_reply_becomes_the_reward_after_any_passing_trouble(pool, judge, replies, reward, parts):
    judge.replies = list(replies)
    scored = score(judge.url, pool, sample())
    assert (scored.reward, scored.parts, scored.failure) == (reward, parts, None)


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([(500, "oops")] * 4, "500 'oops', on the last of 4 attempts"),
        ([(401, "")], "LOCKSTEP_REWARD_TOKEN"),
        ([(404, "no such route")], "404 'no such route'"),
        ([(200, "<html>")], "not JSON"),
        ([(200, "null")], "returned None"),
    ],
)
def test_a_bad_reply_is_a_failure_and_only_passing_trouble_is_retried(pool, judge, replies, cause):
    judge.replies = list(replies)
    assert cause in score(judge.url, pool, sample()).failure
    assert len(judge.requests) == len(replies)


def test_a_service_that_is_down_or_a_bad_url_is_refused_at_once(pool):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unheard.getsockname()[1]}"
        for url, message in [
            (f"http://{place}", "cannot be reached"),
            (f"https://me:made-up@{place}", "would be saved"),
            (f"http://{place}x", "not a URL"),
            ("http://", "names no host"),
        ]:
            with pytest.raises(UserError, match=message):
                Scorer(url, pool, {})
