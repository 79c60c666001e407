"""Writes a GBNF grammar as Lark that allows the same texts."""

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.gbnf import Alternation, Characters, Concatenation, Name, Node, Repeat, read_gbnf
from tokenmill.text.grammars.gbnf_lexemes import choose_lexemes
from tokenmill.text.grammars.patterns import escaped


def gbnf_to_lark(field: str, text: str) -> str:
    rules = {name: _as_loop(name, body) for name, body in read_gbnf(field, text).items()}
    finite = _terminating(rules, needs_all=False)
    if endless := next((name for name in _reachable(rules) if rules[name] not in finite), None):
        raise InvalidInputError(field, f"has a rule that can never end: {endless}")
    return _Writer(rules, choose_lexemes(rules, _terminating(rules, needs_all=True))).grammar()


def _parts(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Repeat):
        return (node.part,)
    return node.parts if isinstance(node, Concatenation | Alternation) else ()


def _options(node: Node) -> list[tuple[Node, ...]]:
    match node:
        case Alternation(parts):
            return [option for part in parts for option in _options(part)]
        case Concatenation((Alternation() | Repeat(_, 0, 1) as only,)):
            return _options(only)
        case Repeat(part, 0, 1):
            return [*_options(part), ()]
    return [node.parts if isinstance(node, Concatenation) else (node,)]


def _as_loop(name: str, body: Node) -> Node:
    """Rewrites a rule that starts or ends with itself, as in `ws ::= (" " ws)?`, as a loop, which can be a lexeme."""
    before, middle, after = [], [], []
    for option in _options(body):
        is_self = [isinstance(part, Name) and part.name == name for part in option]
        if is_self and is_self[-1]:
            before.append(Concatenation(option[:-1]))
        elif is_self and is_self[0]:
            after.append(Concatenation(option[1:]))
        else:
            middle.append(Concatenation(option))
    if not middle or not (before or after):
        return body
    lead, trail = ([Repeat(Alternation(tuple(loop)), 0, None)] if loop else [] for loop in (before, after))
    return Concatenation((*lead, Alternation(tuple(middle)), *trail))


def _reachable(rules: dict[str, Node]) -> list[str]:
    names, waiting = {"root": None}, [rules["root"]]
    while waiting:
        node = waiting.pop()
        waiting += _parts(node)
        if isinstance(node, Name) and node.name not in names:
            names[node.name] = None
            waiting.append(rules[node.name])
    return list(names)[::-1]


def _terminating(rules: dict[str, Node], *, needs_all: bool) -> set[Node]:
    """Returns the nodes that can expand to characters alone. With `needs_all`, every expansion must do so."""
    users: dict[Node, list[Node]] = {}
    missing: dict[Node, int] = {}
    waiting = list(rules.values())
    while waiting:
        node = waiting.pop()
        waiting += _parts(node)
        needed = (rules[node.name],) if isinstance(node, Name) else _parts(node)
        missing[node] = len(needed)
        if not needs_all and isinstance(node, Alternation | Repeat):
            missing[node] = 0 if isinstance(node, Repeat) and node.min_count == 0 else 1
        for part in needed:
            users.setdefault(part, []).append(node)
    terminating = [node for node, count in missing.items() if count == 0]
    for node in terminating:
        for user in users.get(node, ()):
            missing[user] -= 1
            if missing[user] == 0:
                terminating.append(user)
    return set(terminating)


class _Writer:
    """Writes parsed rules as Lark, with a terminal for each of the `lexemes`."""

    def __init__(self, rules: dict[str, Node], lexemes: set[Node]) -> None:
        self._rules = rules
        self._lexemes = lexemes
        self._names: dict[tuple[Node, bool], str] = {}
        self._waiting: list[tuple[Node, bool]] = []

    def grammar(self) -> str:
        lines = [f"start: {self._write(Name('root'), False)}"]
        while self._waiting:
            lines.append(f"{self._names[self._waiting[-1]]}: {self._write(*self._waiting.pop())}")
        return "\n".join(lines)

    def _name(self, node: Node, is_lexeme: bool) -> str:
        if (node, is_lexeme) not in self._names:
            self._names[node, is_lexeme] = f"{'T' if is_lexeme else 'r'}{len(self._names)}"
            self._waiting.append((node, is_lexeme))
        return self._names[node, is_lexeme]

    def _write(self, node: Node, is_in_lexeme: bool) -> str:
        if not is_in_lexeme and node in self._lexemes and not isinstance(node, Characters):
            return self._name(node, True)
        match node:
            case Characters():
                return f"/{_regex(node)}/"
            case Name(name):
                return self._name(self._rules[name], is_in_lexeme)
            case Repeat(part, min_count, max_count):
                counts = f"{{{min_count},{'' if max_count is None else max_count}}}"
                return f"({self._write(part, is_in_lexeme)}){counts}" if max_count != 0 else '""'
            case Concatenation(parts) if is_in_lexeme and parts and all(isinstance(part, Characters) for part in parts):
                return f"/{''.join(_regex(part) for part in parts if isinstance(part, Characters))}/"
            case Concatenation(parts):
                return " ".join(self._write(part, is_in_lexeme) for part in parts) or '""'
            case Alternation(parts):
                return "(" + " | ".join(self._write(part, is_in_lexeme) for part in parts) + ")"


def _regex(node: Characters) -> str:
    if len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return escaped(chr(node.ranges[0][0]))
    return "[" + "".join(f"{escaped(chr(low))}-{escaped(chr(high))}" for low, high in node.ranges) + "]"
