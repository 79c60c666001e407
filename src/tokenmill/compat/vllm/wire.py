"""Encodes the messages between libvllm and its worker.

A message has a call's number, a count of parts, and each part after its length.
"""

import asyncio
import struct

_HEAD, _LENGTH = struct.Struct("=QI"), struct.Struct("=I")


async def read_message(reader: asyncio.StreamReader) -> tuple[int, list[bytes]]:
    call, count = _HEAD.unpack(await reader.readexactly(_HEAD.size))
    parts = []
    for _ in range(count):
        [length] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        parts.append(await reader.readexactly(length))
    return call, parts


def encode_message(call: int, *parts: str | bytes) -> bytes:
    encoded = [part if isinstance(part, bytes) else _c_string(part) for part in parts]
    return _HEAD.pack(call, len(parts)) + b"".join(_LENGTH.pack(len(part)) + part for part in encoded)


def _c_string(text: str) -> bytes:
    """Encodes text for C. A NUL is replaced, since it would end the string early."""
    return text.replace("\0", "\ufffd").encode(errors="replace")
