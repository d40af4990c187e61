"""Finds code whose result may depend on the order of evaluation, which C++ leaves to the compiler.

GCC evaluates a call's arguments from the last to the first, and clang from the first. The text is read
without a parser, so every doubt counts as a dependence: that costs only time.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

_DIRECTIVE = re.compile(rb"^#.*", re.MULTILINE)
_TEXT = re.compile(rb""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)'""")
_BRACED_LIST = re.compile(rb"(?<=[(,])\s*\{([^;{}]*)\}")
_CALL = re.compile(rb"\b(operator\s*\(\s*\)|[A-Za-z_]\w*)\s*(?:<[\w\s:,*<>]{0,200}>\s*)?\(")
_VARIABLE = re.compile(rb"(?<!\w)(?<!::)([A-Za-z_]\w*)\b(?!\s*(?:\(|::))")
_OPERATOR = rb"(?<![-+])[-+*/](?![-+=>])|[=!]=| [<>]=? | [&|^%] "
# A star with a space on one side only declares a pointer, or follows one.
_POINTER = re.compile(rb"(?<=\s)\*+(?=\w)|(?<=[\w>])\*+(?=\s)")
_ASSIGNMENT = re.compile(rb"(?:[-+*/%|&^]|(?<![=!<>]))=(?!=)")
_KEYWORDS = {b"if", b"for", b"while", b"switch", b"catch", b"constexpr", b"return", b"__attribute__"}
_MUTATOR = (
    rb"(?:\.|->)\s*(?:(?:push|pop|emplace|fetch_)\w*|insert|erase|clear|resize|reset|release|append|\w+_)"
    rb"\s*\("
)
# Variables that an expression visibly changes.
_CHANGED = re.compile(
    rb"(?:\b(?:move|exchange|forward\s*<[^()]{0,200}>)|(?:at|torch)::\w+_)\s*\(\s*(\w+)"
    + rb"|\b(\w+)\s*(?:\+\+|--|%s|[-+*/|&^]?=(?!=))" % _MUTATOR
    + rb"|(?:\+\+|--)\s*(\w+)\b(?!\.(?:begin|end)\()"
)
# Libraries' calls that give something else each time: by name, or since no argument could decide the result.
_STATEFUL = re.compile(
    rb"\b\w*(?:[rR]and|[nN]ext|pop|[rR]ead(?!er)|uniform|normal_|bernoulli|multinomial|dropout)\w*\s*\("
    rb"|(?<![\w.>:~])(?!operator|void|int|float|double|bool|size_t|scalar_t)[a-z_]\w*\s*\(\s*\)"
    rb"|\(\s*(?:gen|rng|generator|engine)\s*\)"
    rb"|\b(?:swap|mem(?:cpy|move|set)|getline|f?getc|strtok|f?printf|f?scanf|\w+_out)\s*\("
)

# What follows the parameters of a function with a body, and of one that is defined elsewhere.
_BODY = re.compile(rb"(?:\s|&|\b(?:const|noexcept|override|final)\b)*(?:(?:->|:)[^;{}]{0,2000})?\{")
_DECLARED = re.compile(rb"\s*(?:noexcept\s*|override\s*|=\s*0\s*)*;")
_AFTER_A_TYPE = re.compile(rb"(?<!return)(?<!else)(?<!new)(?<!throw)(?<=[\w>])(?<!->)(?:\s+[*&]?|[*&]\s+)\Z")
_IN_INITIALISERS = re.compile(rb"(?:,|\)\s*:)\s*\Z")
_LAMBDA = re.compile(rb"\b(\w+)\s*=\s*\[[^\]]*\]([^;{}]{0,2000})\{")
# Variables held by value, which a function may change without anyone else seeing it.
_OWN = re.compile(
    rb"\b(?!(?:return|else|do|case)\b)\w+(?:\s*<[^;(){}]{0,200}>)?\s+(\w+(?:\s*,\s*\w+(?=\s*[,;]))*)\s*[=;,:({)]"
)
_SHARED = re.compile(rb"\b(?:static|thread_local|extern)\b(?!\s+const)[^;=({]*?(\w+)\s*[;=({\[]")
_SUBSCRIPT = rb"\[(?:[^][;]|\[(?:[^][;]|\[[^][;]*\])*\])*\]"
# As in (*p)++ or at(i) = 0, where any name of the statement may be the one written through.
_WRITTEN_THROUGH_BRACKETS = re.compile(rb"\)\s*(?:(?:[-+*/%|&^]|<<|>>)?=(?!=)|(?:\+\+|--)(?!\s*[\w(*]))")
# Objects of the standard library that change with each use.
_SOURCE = re.compile(
    rb"\b(?:\w+_distribution|mt19937\w*|minstd_rand0?|ranlux\w+|\w*random_(?:engine|device)|i(?:f|string)?stream)\b"
    rb"\s*(?:<[^;(){}]{0,200}>)?[\s&*]*(\w+)"
)
# The root of each place that is written to, and the way from it.
_WRITTEN = re.compile(
    rb"(?<![\w.])(?<!->)((?:[;{}()=,]\s*\*\s*)?)([A-Za-z_]\w*)((?:\s*(?:\.\s*\w+|->\s*\w+|%s))*?)"
    % _SUBSCRIPT
    + rb"\s*(?:(?:[-+*/%%|&^]|<<|>>)?=(?!=)|\+\+|--|(?<=\w)%s|(?<=\])%s)" % (_MUTATOR, _MUTATOR)
)
_ADVANCED = re.compile(rb"(?:\+\+|--)\s*([*(]*)\s*([A-Za-z_]\w*)(\s*(?:\[|->))?|[;{}]\s*(\w+)\s*(?:<<|>>)")
_ALIAS = re.compile(rb"[\w>]\s*[*&]+\s*(?:const\s+|__restrict__\s+)?\w+\s*=(?!=)")


def _closings(code: bytes) -> dict[int, int]:
    """Where each bracket closes."""
    closings: dict[int, int] = {}
    open_brackets: list[int] = []
    for mark in re.finditer(rb"[(){}]", code):
        if mark[0] in b"({":
            open_brackets.append(mark.start())
        elif open_brackets:
            closings[open_brackets.pop()] = mark.start()
    return closings


def _functions(code: bytes) -> Iterator[tuple[bytes, bytes, bytes | None]]:
    """The name, parameters and body of each function; no body if it is only declared."""
    closings = _closings(code)
    for call in _CALL.finditer(code):
        if call[1] in _KEYWORDS or (end := closings.get(call.end() - 1)) is None:
            continue
        before = code[max(0, call.start() - 80) : call.start()]
        if (body := _BODY.match(code, end + 1)) and not _IN_INITIALISERS.search(before):
            yield call[1], code[call.end() : end + 1], code[body.end() - 1 : closings.get(body.end() - 1)]
        elif _DECLARED.match(code, end + 1) and _AFTER_A_TYPE.search(before):
            yield call[1], b"", None
    for named in _LAMBDA.finditer(code):
        yield named[1], named[2], code[named.end() - 1 : closings.get(named.end() - 1)]


def _written_outside(parameters: bytes, body: bytes) -> set[bytes]:
    """The names through which a function changes what is not its own."""
    own = {name for names in _OWN.findall(parameters + body) for name in re.findall(rb"\w+", names)}
    own -= set(_SHARED.findall(body))
    body = re.sub(rb"\b(return|else|do)\b", b";", body)
    body = _ALIAS.sub(b" ", body)  # Making a pointer or a reference writes nothing through it.
    places = _WRITTEN.findall(body)
    places += [(star, name or stream, way) for star, name, way, stream in _ADVANCED.findall(body)]
    # A tensor or an accessor held by value still shares its memory.
    written = {name for star, name, way in places if name not in own or star or re.search(rb"\[|->", way)}
    for statement in filter(_WRITTEN_THROUGH_BRACKETS.search, body.split(b";")):
        written.update(_VARIABLE.findall(statement))
    return written | set(re.findall(rb"\b(\w+)\s*\.\s*\w+_\s*\(", body))


class _Effects:
    """Which of the project's functions may change something that their callers can see."""

    def __init__(self, code: bytes) -> None:
        self.functions: set[bytes] = set()
        self.variables: set[bytes] = set()
        self._sources = set(_SOURCE.findall(code))
        classes = set(re.findall(rb"\b(?:struct|class)\s+(\w+)", code))
        callers: defaultdict[bytes, set[bytes]] = defaultdict(set)
        declared, defined = set(), set()
        for name, parameters, body in set(_functions(code)):
            if body is None:
                declared.add(name)
                continue
            defined.add(name)
            # A constructor's assignments go to its own members.
            counts = name not in classes or b"++" in body or b"--" in body
            written = _written_outside(parameters, body) if counts else set()
            if written or self._of_library(body):
                self.functions.add(name)
                self.variables |= written
            for callee in _CALL.findall(body):
                callers[callee].add(name)
        self._known = defined - classes
        waiting = [*self.functions, *(declared - defined - classes)]
        if any(name.startswith(b"operator") and b"(" in name for name in waiting):
            # An object with such an operator is called by the name of a variable.
            waiting += set(callers) & set(_VARIABLE.findall(code)) - defined - classes - _KEYWORDS
        while waiting:
            self.functions.add(name := waiting.pop())
            waiting += callers.pop(name, ())

    def of_project(self, text: bytes) -> bool:
        return not self.functions.isdisjoint(_CALL.findall(text))

    def _of_library(self, text: bytes) -> bool:
        draws = self._sources and not self._sources.isdisjoint(re.findall(rb"(\w+)\s*[.(]", text))
        return bool(draws or _STATEFUL.search(text))

    def within(self, text: bytes) -> bool:
        return self.of_project(text) or self._of_library(text)

    def seen_by_another(self, arguments: list[bytes]) -> bool:
        used = [set(_VARIABLE.findall(argument)) for argument in arguments]
        mentions = Counter(name for names in used for name in names)
        for index, argument in enumerate(arguments):
            changed = {b"".join(names) for names in _CHANGED.findall(argument)}
            if self.of_project(argument):
                changed |= used[index] | self.variables
                # Any other function of the project may read what this one writes.
                others = b",".join(arguments[:index] + arguments[index + 1 :])
                if not self._known.isdisjoint(_CALL.findall(others)):
                    return True
            if any(mentions[name] > (name in used[index]) for name in changed):
                return True
        return False


def _lists(statement: bytes, separator: bytes) -> Iterator[list[bytes]]:
    """The parts between the separators of each pair of brackets."""
    cuts: list[list[re.Match[bytes]]] = []
    for mark in re.finditer(rb"[()]|" + separator, statement):
        if mark[0] == b"(":
            cuts.append([mark])
        elif cuts:
            cuts[-1].append(mark)
            if mark[0] == b")" and len(marks := cuts.pop()) > 2:
                yield [statement[before.end() : after.start()] for before, after in pairwise(marks)]


def depends_on_order(code: bytes) -> bool:
    code = _TEXT.sub(b" 0 ", _DIRECTIVE.sub(b"", code))
    effects = _Effects(code)
    for statement in set(re.split(rb"[;{}]", _BRACED_LIST.sub(rb" \1 ", code))):
        if b"(" not in statement or not (effects.within(statement) or _CHANGED.search(statement)):
            continue
        # The operands of an overloaded operator are arguments too.
        operands = _lists(b"(%s)" % statement, b",|" + _OPERATOR)
        if any(sum(map(effects.within, parts)) > 1 for parts in operands):
            return True
        sides = _ASSIGNMENT.split(_POINTER.sub(b" ", statement))  # C++17 orders an assignment's.
        operations = (parts for side in sides for parts in _lists(b"(%s)" % side, _OPERATOR))
        if any(map(effects.seen_by_another, chain(_lists(statement, rb","), operations))):
            return True
    return False
