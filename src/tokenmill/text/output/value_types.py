"""Finds the JSON types that a tool's schema allows at each place in its arguments. The schema need not be sound."""

from collections.abc import Mapping
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.text.json_schema.cases import Case, Cases
from tokenmill.text.json_schema.document import Document, Subschema


class ValueTypes:
    """Describes the values at one place in the arguments. Each fits one of the lists in `alternatives`."""

    def __init__(self, cases: Cases, alternatives: list[list[Subschema]]) -> None:
        self._cases = cases
        self._possible: list[Case]
        try:
            self._possible = [case for subschemas in alternatives if subschemas for case in cases.of(subschemas)]
        except (InvalidInputError, RecursionError):
            self._possible = []
        self._children: dict[str | int | None, ValueTypes] = {}
        # This is empty if the schema says nothing.
        self.allowed = {json_type for case in self._possible for json_type in case.facts.types}
        self.names = {name for case in self._possible for name in case.facts.members}
        prefixes = (keywords.get("prefixItems", ()) for case in self._possible for keywords in case.facts.keywords)
        self._num_prefix_items = max(map(len, prefixes), default=0)

    @classmethod
    def of_arguments(cls, schema: Mapping[str, Any]) -> "ValueTypes":
        document = Document("parameters", schema, is_lenient=True)
        return cls(Cases(document), [[document.root]])

    def member(self, name: str | None) -> "ValueTypes":
        """Describes the value of a key. None stands for any key that is not listed."""
        listed = name if name in self.names else None
        if listed not in self._children:
            objects = [case for case in self._possible if listed is None or listed in case.facts.members]
            self._children[listed] = ValueTypes(self._cases, [case.member(listed) for case in objects])
        return self._children[listed]

    def item(self, index: int) -> "ValueTypes":
        index = min(index, self._num_prefix_items)
        if index not in self._children:
            self._children[index] = ValueTypes(self._cases, [_item(case, index) for case in self._possible])
        return self._children[index]

    def forbids(self, json_type: str) -> bool:
        return bool(self.allowed) and json_type not in self.allowed


def _item(case: Case, index: int) -> list[Subschema]:
    subschemas = []
    for subschema, keywords in zip(case.conjuncts, case.facts.keywords, strict=True):
        if index < len(keywords.get("prefixItems", ())):
            subschemas.append(subschema.at("prefixItems", index))
        elif isinstance(keywords.get("items"), dict):
            subschemas.append(subschema.at("items"))
    return subschemas
