"""Reading a run's folder back."""

import hashlib
import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_timings(rows):
    return [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in rows]


def contents(out):
    """All that must be the same in two runs of one command, wherever their folders are."""
    patterns = ("samples/*", "eval/*", "adapter/*.safetensors", "checkpoints/*/*.safetensors")
    files = {str(p.relative_to(out)): hashlib.sha256(p.read_bytes()).hexdigest() for g in patterns for p in out.glob(g)}
    return files | {"metrics": without_timings(read_jsonl(out / "metrics.jsonl"))}


def wandb_records(path):
    """An offline record is a LevelDB log of protobuf messages, cut into fragments at block boundaries."""
    data, at, message = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        message += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""
        if -at % BLOCK < HEADER:
            at += -at % BLOCK


def wandb_history(path):
    """As the rows of metrics.jsonl."""
    items = (record.history.item for record in wandb_records(path) if record.HasField("history"))
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]
    return [{"step": row["_step"]} | {k: v for k, v in row.items() if not k.startswith("_")} for row in rows]
