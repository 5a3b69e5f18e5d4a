"""Reading back what wandb stored offline."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def read_offline(path):
    """wandb's file is a LevelDB log: blocks of fragments, each with a checksum, a length and a kind."""
    data, records, pending = path.read_bytes(), [], b""
    for start in range(0, len(data), BLOCK):
        block, at = data[start : start + BLOCK], 0 if start else HEADER
        while at + HEADER <= len(block):
            length, kind = struct.unpack_from("<HB", block, at + 4)
            pending += block[at + HEADER : at + HEADER + length]
            at += HEADER + length
            if kind in (1, 4):  # whole, or the last fragment
                records.append(Record.FromString(pending))
                pending = b""
    return records


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(path):
    rows = [as_dict(record.history.item) for record in read_offline(path) if record.HasField("history")]
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]


def offline_files(run="run"):
    return sorted(Path(run).glob("wandb/offline-run-*/*.wandb"))
