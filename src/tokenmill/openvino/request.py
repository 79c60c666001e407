"""Defines a request with the fields that only OpenVINO reads."""

from dataclasses import dataclass

from tokenmill.engine.request import Request


@dataclass(frozen=True)
class OpenVinoRequest(Request):
    """Holds a request that has been checked against what OpenVINO can do."""

    prompt_text: str | None = None  # if it came as text, since a vision pipeline takes no ids
    structural_tags: str | None = None  # in place of `grammar`, since OpenVINO enforces its own
