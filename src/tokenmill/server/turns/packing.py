"""Reasoning as an opaque string, for clients that send back nothing else of it. It is encoded, not secret."""

import base64

_PREFIX = "tokenmill:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Empty for what another vendor has encrypted."""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode() if packed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
