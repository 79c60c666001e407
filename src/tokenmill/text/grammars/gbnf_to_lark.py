"""Writes a GBNF grammar as Lark that allows the same texts."""

from tokenmill.errors import InvalidInputError
from tokenmill.text.grammars.gbnf import Characters, Either, Name, Node, Repeat, Series, read_gbnf
from tokenmill.text.grammars.gbnf_lexemes import choose_lexemes
from tokenmill.text.grammars.patterns import escaped


def gbnf_to_lark(field: str, text: str) -> str:
    rules = {name: _as_loop(name, body) for name, body in read_gbnf(field, text).items()}
    finite = _settled(rules, needs_all=False)
    if endless := next((name for name in _reachable(rules) if rules[name] not in finite), None):
        raise InvalidInputError(field, f"has a rule that can never end: {endless}")
    return _Writer(rules, choose_lexemes(rules, _settled(rules, needs_all=True))).grammar()


def _parts(node: Node) -> tuple[Node, ...]:
    return (node.part,) if isinstance(node, Repeat) else node.parts if isinstance(node, Series | Either) else ()


def _options(node: Node) -> list[tuple[Node, ...]]:
    match node:
        case Either(parts):
            return [option for part in parts for option in _options(part)]
        case Series((Either() | Repeat(_, 0, 1) as only,)):
            return _options(only)
        case Repeat(part, 0, 1):
            return [*_options(part), ()]
    return [node.parts if isinstance(node, Series) else (node,)]


def _as_loop(name: str, body: Node) -> Node:
    """A rule that starts or ends with itself, as in `ws ::= (" " ws)?`, is a loop, and a loop can be a lexeme."""
    before, middle, after = [], [], []
    for option in _options(body):
        is_self = [isinstance(part, Name) and part.name == name for part in option]
        if is_self and is_self[-1]:
            before.append(Series(option[:-1]))
        elif is_self and is_self[0]:
            after.append(Series(option[1:]))
        else:
            middle.append(Series(option))
    if not middle or not (before or after):
        return body
    lead, trail = ([Repeat(Either(tuple(loop)), 0, None)] if loop else [] for loop in (before, after))
    return Series((*lead, Either(tuple(middle)), *trail))


def _reachable(rules: dict[str, Node]) -> list[str]:
    names, waiting = {"root": None}, [rules["root"]]
    while waiting:
        waiting += _parts(node := waiting.pop())
        if isinstance(node, Name) and node.name not in names:
            names[node.name] = None
            waiting.append(rules[node.name])
    return list(names)[::-1]


def _settled(rules: dict[str, Node], *, needs_all: bool) -> set[Node]:
    """The nodes that come down to characters: in every way, and so without recursion, or else in at least one."""
    users: dict[Node, list[Node]] = {}
    missing: dict[Node, int] = {}
    waiting = list(rules.values())
    while waiting:
        waiting += _parts(node := waiting.pop())
        needed = (rules[node.name],) if isinstance(node, Name) else _parts(node)
        missing[node] = len(needed)
        if not needs_all and isinstance(node, Either | Repeat):
            missing[node] = 0 if isinstance(node, Repeat) and node.least == 0 else 1
        for part in needed:
            users.setdefault(part, []).append(node)
    settled = [node for node, count in missing.items() if count == 0]
    for node in settled:
        for user in users.get(node, ()):
            missing[user] -= 1
            if missing[user] == 0:
                settled.append(user)
    return set(settled)


class _Writer:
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
            case Repeat(part, least, most):
                counts = f"{{{least},{'' if most is None else most}}}"
                return f"({self._write(part, is_in_lexeme)}){counts}" if most != 0 else '""'
            case Series(parts) if is_in_lexeme and parts and all(isinstance(part, Characters) for part in parts):
                return f"/{''.join(_regex(part) for part in parts if isinstance(part, Characters))}/"
            case Series(parts):
                return " ".join(self._write(part, is_in_lexeme) for part in parts) or '""'
            case Either(parts):
                return "(" + " | ".join(self._write(part, is_in_lexeme) for part in parts) + ")"


def _regex(node: Characters) -> str:
    if len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return escaped(chr(node.ranges[0][0]))
    return "[" + "".join(f"{escaped(chr(low))}-{escaped(chr(high))}" for low, high in node.ranges) + "]"
