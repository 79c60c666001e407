"""Defines the entries of the API reference, and the sections that they are in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenmill.server.json_encoding import Json

MODEL = "MODEL"  # in an example, the API page puts the name of a served model in its place
QUESTION = [{"role": "user", "content": "Describe a lighthouse."}]


@dataclass(frozen=True)
class Entry:
    """Describes a route. Any other route with the same handler is named as its alias."""

    route: str  # the method and the path
    answer: object  # a shape; None if the body is empty or is text
    example: Json | None = None  # a request's body
    events: object = None  # the shape of each event of a stream
    tasks: Sequence[str] = ()  # the example needs a model with one of these, the best first; empty allows any
    query: Mapping[str, str] = field(default_factory=dict)  # the optional parameters, with their descriptions
    successes: Mapping[int, str] = field(default_factory=lambda: {200: "The answer."})
    is_text: bool = False


@dataclass(frozen=True)
class Section:
    name: str
    description: str
    entries: Sequence[Entry]
    base_path: str | None = None  # what this API's clients take as their base URL, after the server's address
