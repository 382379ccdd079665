"""The order and the grouping of messages. tests/test_exactness.py has the outbox in a real engine."""

import asyncio

import msgspec
import pytest


def sent_by(script):
    """Runs in a host, since importing SGLang changes a process."""
    from sglang.srt.managers import io_struct

    from lockstep.rollout.patches.outbox import Outbox

    def request(name):
        kind = io_struct.TokenizedGenerateReqInput
        required = {field.name: None for field in msgspec.structs.fields(kind) if field.required}
        return kind(**required | {"rid": name, "sampling_params": io_struct.SamplingParams()})

    async def main():
        for step in script.split():
            if step == "turn":
                await asyncio.sleep(0)
            elif step == "pause":
                await asyncio.sleep(0.05)
            elif step == "abort":
                outbox.post(step)
            else:
                requests = list(map(request, step))
                outbox.post(io_struct.BatchTokenizedGenerateReqInput(batch=requests) if step[1:] else requests[0])
                for posted in requests:
                    posted.rid = "edited"

    sent = []
    outbox = Outbox(sent.append)
    asyncio.run(main())
    return [message if message == "abort" else "".join(request.rid for request in message) for message in sent]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a bc d pause", ["abcd"]),
        ("a turn bc turn d turn e pause", ["abcde"]),
        ("a pause b pause", ["a", "b"]),
        ("a b abort c pause", ["ab", "abort", "c"]),
        ("abort pause", ["abort"]),
    ],
)
def test_requests_leave_together_in_order_and_as_they_were_posted(host, script, expected):
    assert host.run(sent_by, script) == expected
