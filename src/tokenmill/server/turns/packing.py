"""Packs reasoning into an opaque string, for clients that send back nothing else. It is encoded, not secret."""

import base64

_PREFIX = "tokenmill:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Returns the reasoning in a packed string, or "" for one that another vendor has encrypted."""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode() if packed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
