"""Splits a schema into its cases, for the tool formats that write an object's members and strings in their own way."""

from dataclasses import dataclass

from tokenmill.text.json_schema.document import Document, Path, Subschema
from tokenmill.text.json_schema.overlap import Facts, Overlap, identity

_MAX_WORK = 200_000  # schemas, keys and values looked at for one document
JSON_ONLY_KEYWORDS = ("patternProperties", "minProperties", "maxProperties", "const", "enum")  # of an object


@dataclass(frozen=True)
class Case:
    """The values that fit all of `parts`, in which each union has been settled."""

    parts: list[Subschema]
    conjuncts: list[Subschema]
    facts: Facts

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.facts.members, *self.facts.required]))

    def uses(self, keywords: tuple[str, ...]) -> str | None:
        return next((keyword for own in self.facts.keywords for keyword in keywords if keyword in own), None)

    def allows(self, word: bool | None) -> bool:
        kind, values = "null" if word is None else "boolean", self.facts.values
        return kind in self.facts.types and (values is None or identity(word) in values)

    def member(self, name: str | None) -> list[Subschema]:
        """What holds for the value of a key. None stands for one that is not listed."""
        listed = [] if name is None else self.facts.members.get(name, [])
        return listed + [
            part.at("additionalProperties")
            for part, own in zip(self.conjuncts, self.facts.keywords, strict=True)
            if "additionalProperties" in own
            and "patternProperties" not in own
            and name not in own.get("properties", ())
        ]


class Cases:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._overlap = Overlap(document)
        self._work = 0

    def of(self, parts: list[Subschema]) -> list[Case]:
        """Without those that plainly allow no value."""
        found: list[Case] = []
        waiting: list[tuple[list[Subschema], frozenset[Path]]] = [(parts, frozenset())]
        while waiting:
            if self._work > _MAX_WORK:
                self._document.refuse((), "has too many alternatives for this model's tool format; use fewer unions")
            parts, settled = waiting.pop()
            facts = self._overlap.facts(parts)
            self._work += len(facts.keywords) + len(facts.members) + len(facts.values or ())
            if not facts.types:
                continue
            if union := next((own for own in facts.choices if own[0].path not in settled), None):
                waiting += [([*parts, branch], settled | {union[0].path}) for branch in reversed(union)]
            else:
                found.append(Case(parts, [own for part in parts for own in self._document.conjuncts(part)], facts))
        return found


def is_text(types: set[str]) -> bool:
    """Whether an argument is a bare string. One that may be of another type too can be JSON."""
    return types - {"null"} == {"string"}
