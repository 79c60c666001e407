"""Splits a schema into cases without unions, for the tool formats that do not write their arguments as JSON."""

from dataclasses import dataclass

from tokenmill.text.json_schema.document import Document, Path, Subschema
from tokenmill.text.json_schema.overlap import Facts, Overlap, identity

_MAX_WORK = 200_000  # schemas, keys and values looked at for one document
# A tool format that does not write JSON cannot hold an object to these.
JSON_ONLY_KEYWORDS = ("patternProperties", "minProperties", "maxProperties", "const", "enum")


@dataclass(frozen=True)
class Case:
    """Describes the values that fit all of `conjuncts`, which hold one chosen branch of each union."""

    conjuncts: list[Subschema]
    facts: Facts

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.facts.members, *self.facts.required]))

    def uses(self, names: tuple[str, ...]) -> str | None:
        """Returns the first of these keywords that the case has, or None."""
        return next((name for keywords in self.facts.keywords for name in names if name in keywords), None)

    def allows(self, constant: bool | None) -> bool:
        json_type, values = "null" if constant is None else "boolean", self.facts.values
        return json_type in self.facts.types and (values is None or identity(constant) in values)

    def member(self, name: str | None) -> list[Subschema]:
        """Returns the subschemas for the value of a key. A name of None stands for any key that is not listed."""
        listed = [] if name is None else self.facts.members.get(name, [])
        return listed + [
            subschema.at("additionalProperties")
            for subschema, keywords in zip(self.conjuncts, self.facts.keywords, strict=True)
            if "additionalProperties" in keywords
            and "patternProperties" not in keywords
            and name not in keywords.get("properties", ())
        ]


class Cases:
    """Lists the cases of one document's subschemas, within a limit on the work for all of them."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._overlap = Overlap(document)
        self._work = 0

    def of(self, subschemas: list[Subschema]) -> list[Case]:
        """Returns the cases of a value that fits all the subschemas, except those that plainly allow no value."""
        found: list[Case] = []
        waiting: list[tuple[list[Subschema], frozenset[Path]]] = [(subschemas, frozenset())]
        while waiting:
            if self._work > _MAX_WORK:
                self._document.refuse((), "has too many alternatives for this model's tool format", "use fewer unions")
            subschemas, settled = waiting.pop()
            facts = self._overlap.facts(subschemas)
            self._work += len(facts.keywords) + len(facts.members) + len(facts.values or ())
            if not facts.types:
                continue
            if union := next((union for union in facts.unions if union[0].path not in settled), None):
                waiting += [([*subschemas, branch], settled | {union[0].path}) for branch in reversed(union)]
            else:
                conjuncts = [conjunct for subschema in subschemas for conjunct in self._document.conjuncts(subschema)]
                found.append(Case(conjuncts, facts))
        return found


def is_text(types: set[str]) -> bool:
    """Says whether an argument of these types is written as a bare string, rather than as JSON."""
    return types - {"null"} == {"string"}
