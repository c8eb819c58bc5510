"""How records and tensor summaries are written as text. The recorder carries this file into other environments."""

from __future__ import annotations

import base64
import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

FORMAT, VERSION = "parity-trace", 2
PORTABLE_VERSION = 3
"""Of a portable baseline, in which each trace is followed by its widened one, and of a trace made with --every."""
PROJECTIONS = 3
BUCKETS, FEATURES = 128, 32
"""The numbers that --equivalent keeps of a tensor, and of a model's output."""
REAL_UPDATES, EVALUATED_VECTORS = 3, 4096
"""It holds so many real updates against the widened ones, and keeps so many vectors of each evaluated output."""
MAX_MICRO_BATCHES = 4096
"""An update describes this many one by one."""
MAX_LAYERS = 20_000
"""About so many calls of modules are described, at the update whose layers are asked for."""
OTHER_FIELDS = "the rest"
"""The name under which the tail of a long list of fields is digested as one."""
BY_HAND = "no optimizer"
"""The class that an update has when the script changes its weights itself."""
UNREAD = {"digest": "0" * 16, "sketch": [0.0] * (1 + PROJECTIONS)}
"""Stands for the gradients and the weights of an update that --every leaves unread."""
MASK = (1 << 64) - 1

Record = dict[str, Any]
Summary = tuple[int, Sequence[float]]
"""A tensor's digest and its sketch: the norm, then the projections."""

ENTRY = struct.Struct(f"<Q{1 + PROJECTIONS}f")
_PREFIX = len(b'{"crc":"00000000",')
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(record: Record) -> bytes:
    """One line of JSON, led by the checksum of the rest."""
    body = _as_json(record).encode()[1:]
    return b'{"crc":"%08x",%s\n' % (zlib.crc32(body), body)


def decode(line: bytes) -> Record:
    """Raises ValueError for a damaged line."""
    body = line.rstrip(b"\r\n")[_PREFIX:]
    if line[:_PREFIX] != b'{"crc":"%08x",' % zlib.crc32(body):
        raise ValueError("it does not match its checksum")
    record: Record = json.loads(b"{" + body)
    return record


def combine(*digests: int) -> int:
    """A digest of digests, in order."""
    return xxh3_64_intdigest(struct.pack(f"<{len(digests)}Q", *digests))


def hexed(digest: int) -> str:
    return f"{digest & MASK:016x}"


def rounded(sketch: Iterable[float]) -> list[float]:
    return [float(f"{value:.8g}") for value in sketch]


def total(sketches: Iterable[Sequence[float]]) -> list[float]:
    """The sketch of several tensors as one. Their order does not matter."""
    columns = list(zip(*sketches)) or [()] * (1 + PROJECTIONS)
    return rounded([sum(sorted(norm * norm for norm in columns[0])) ** 0.5, *(sum(sorted(c)) for c in columns[1:])])


def pack(summaries: dict[int, Summary]) -> Record:
    """Summaries by tensor number, at 32 characters each."""
    numbers = sorted(summaries)
    packed = b"".join(ENTRY.pack(summaries[number][0], *summaries[number][1]) for number in numbers)
    return {"tensors": spans(numbers), "packed": base64.b64encode(packed).decode()}


def pack_digests(digests: Sequence[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(digests)}Q", *digests)).decode()


def spans(numbers: Iterable[int]) -> list[list[int]]:
    """Ascending numbers as [start, stop) pairs."""
    result: list[list[int]] = []
    for number in numbers:
        if result and result[-1][1] == number:
            result[-1][1] += 1
        else:
            result.append([number, number + 1])
    return result


def unspan(pairs: Iterable[Sequence[int]]) -> list[int]:
    return [number for start, stop in pairs for number in range(start, stop)]
