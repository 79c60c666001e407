"""Chooses the parts of a GBNF grammar that llguidance may treat as lexemes.

Its lexer is fast, but goes on for as long as any lexeme can, and never goes back. GBNF has no lexer. So each part
without recursion starts as one lexeme, and is taken apart if it could swallow a character that another reading of the
same text gives to the next lexeme. Single characters are always safe, but cost a parser's step each.
"""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from itertools import product

from tokenmill.request_memory import check_cancelled
from tokenmill.text.grammars.gbnf import Alternation, Characters, Concatenation, Name, Node, Repeat

_MAX_WORK = 1_000_000


class _TooMuchWorkError(Exception):
    pass


def choose_lexemes(rules: dict[str, Node], regular: set[Node]) -> set[Node]:
    """Returns those of the `regular` nodes, which have no recursion, that can each stay one lexeme."""
    whole = set(regular)
    if rules["root"] in whole:
        return whole
    try:
        automaton = _Automaton(rules, whole, 0)
        while greedy := automaton.greedy_lexemes():
            whole -= greedy
            automaton = _Automaton(rules, whole, automaton.work)
    except _TooMuchWorkError:
        return {node for node in regular if isinstance(node, Characters)}
    return whole


@dataclass(frozen=True)
class _Ends:
    """Holds the states that a node's text can start and end with."""

    first: frozenset[int] = frozenset()
    last: frozenset[int] = frozenset()
    may_be_empty: bool = True


class _Automaton:
    """Approximates a grammar with a state for each character, and two for each rule.

    It accepts all that the grammar does and more, since a rule may return to any of its uses, and counts are not kept.
    """

    def __init__(self, rules: dict[str, Node], whole: set[Node], work: int) -> None:
        self.work = work
        self._rules = rules
        self._whole = whole
        self._states: list[tuple[Characters, Node] | None] = []  # with the lexeme that the character is in
        self._within: defaultdict[int, set[int]] = defaultdict(set)
        self._between: defaultdict[int, set[int]] = defaultdict(set)
        self._rule_states: dict[str, tuple[int, int]] = {}
        self._waiting: list[str] = []
        self._reached: dict[int, frozenset[int]] = {}
        [self._start] = self._add(Name("root"), None).first
        while self._waiting:
            name = self._waiting.pop()
            (entry, exit_state), ends = self._rule_states[name], self._add(rules[name], None)
            self._between[entry] |= ends.first | ({exit_state} if ends.may_be_empty else set())
            self._link(ends.last, frozenset([exit_state]), None)

    def greedy_lexemes(self) -> set[Node]:
        """Returns the lexemes that could go on where another parse of the same text starts a new one."""
        greedy: set[Node] = set()
        waiting = [(self._start, self._start)]
        seen = set(waiting)
        while waiting:
            one, other = waiting.pop()
            inside = self._within[one], self._within[other]
            outside = self._next_lexemes(one), self._next_lexemes(other)
            for state, goes_on, restarts in ((one, inside[0], outside[1]), (other, inside[1], outside[0])):
                if self._overlapping(goes_on, restarts) and (label := self._states[state]):
                    greedy.add(label[1])
            pairs = {*self._overlapping(*inside), *self._overlapping(*outside)} - seen
            seen |= pairs
            waiting += pairs
        return greedy

    def _overlapping(self, ours: Set[int], theirs: Set[int]) -> list[tuple[int, int]]:
        """Returns the pairs of states, one from each set, that match a common character."""
        self._spend(len(ours) * len(theirs) + 1)
        states = self._states
        return [
            (min(one, other), max(one, other))
            for one, other in product(ours, theirs)
            if (first := states[one]) and (second := states[other]) and _overlap(first[0], second[0])
        ]

    def _next_lexemes(self, state: int) -> frozenset[int]:
        if state not in self._reached:
            found: set[int] = set()
            waiting = [state]
            while waiting:
                new = self._between[waiting.pop()] - found
                found |= new
                waiting += [target for target in new if self._states[target] is None]
            self._spend(len(found))
            self._reached[state] = frozenset(target for target in found if self._states[target])
        return self._reached[state]

    def _add(self, node: Node, lexeme: Node | None) -> _Ends:
        self._spend(5)
        lexeme = lexeme or (node if node in self._whole else None)
        match node:
            case Characters():
                self._states.append((node, lexeme or node))
                state = frozenset([len(self._states) - 1])
                return _Ends(state, state, False)
            case Name(name) if lexeme:
                return self._add(self._rules[name], lexeme)
            case Name(name):
                if name not in self._rule_states:
                    self._rule_states[name] = len(self._states), len(self._states) + 1
                    self._states += [None, None]
                    self._waiting.append(name)
                return _Ends(frozenset(self._rule_states[name][:1]), frozenset(self._rule_states[name][1:]), False)
            case Alternation(parts):
                options = [self._add(part, lexeme) for part in parts]
                first = frozenset(state for option in options for state in option.first)
                last = frozenset(state for option in options for state in option.last)
                return _Ends(first, last, any(option.may_be_empty for option in options))
            case Repeat(part, min_count, max_count):
                ends = self._add(part, lexeme)
                if max_count is None or max_count > 1:
                    self._link(ends.last, ends.first, lexeme)
                return _Ends(ends.first, ends.last, ends.may_be_empty or min_count == 0)
            case Concatenation(parts):
                ends = _Ends()
                for part in parts:
                    added = self._add(part, lexeme)
                    self._link(ends.last, added.first, lexeme)
                    first = ends.first | added.first if ends.may_be_empty else ends.first
                    last = ends.last | added.last if added.may_be_empty else added.last
                    ends = _Ends(first, last, ends.may_be_empty and added.may_be_empty)
                return ends

    def _link(self, sources: frozenset[int], targets: frozenset[int], lexeme: Node | None) -> None:
        self._spend(len(sources) * len(targets))
        for source in sources:
            (self._within if lexeme else self._between)[source] |= targets

    def _spend(self, work: int) -> None:
        check_cancelled()
        self.work += work
        if self.work > _MAX_WORK:
            raise _TooMuchWorkError


def _overlap(first: Characters, second: Characters) -> bool:
    return any(low <= end and start <= high for low, high in first.ranges for start, end in second.ranges)
