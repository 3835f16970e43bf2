"""What a function's code says, and which outside variables it reads and changes."""

import ast
import dis
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

SHAPE = "<shape>"  # ends a path whose value is only measured
GROWERS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_MEASURES = {"len", "shape", "size", "zeros_like", "ones_like", "empty_like"}
_NO_EFFECT = {"ctx", "kind", "type_comment", "annotation", "returns", "decorator_list"}
_SKIPPED = ("PUSH_NULL", "EXTENDED_ARG", "PRECALL")


class Key(NamedTuple):
    """A constant subscript. ``...`` stands for all entries."""

    value: Any


# A variable, then attributes and keys. A parameter ``x`` is ".x", and any other local variable is "".
Path = tuple[Any, ...]


class Call(NamedTuple):
    callee: Path
    arguments: dict[int | str, Path]  # by position or keyword; empty where one is computed


class Uses(NamedTuple):
    read: set[Path]
    assigned: set[Path]
    grown: set[Path]  # as by ``counts[key] += 1``
    calls: list[Call]
    imports: list[str]
    names: set[str]  # of all attributes, and all strings that could name one


class _Step(NamedTuple):
    op: str
    value: Any
    place: Any


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> Iterator[_Step]:
    """The instructions, spelt alike in every release of Python."""
    for step in dis.get_instructions(code):
        place = step.positions and (step.positions.lineno, step.positions.col_offset)
        op = step.opname.replace("METHOD", "ATTR").replace("SMALL_INT", "CONST")
        if len(fused := re.findall("(?:LOAD|STORE)_FAST", op)) == 2:
            yield from (_Step(own, name, None) for own, name in zip(fused, step.argval, strict=True))
        elif op == "KW_NAMES":
            yield _Step(op, code.co_consts[step.arg or 0], place)
        elif op not in _SKIPPED:
            yield _Step("BINARY_SUBSCR" if step.argrepr == "[]" else op, step.argval, place)


def _with_paths(code: CodeType, parameters: set[str], enclosed: set[str]) -> list[_Step]:
    """The instructions, with one step "PATH" for a variable and its attributes and constant keys."""
    steps: list[_Step] = []
    for op, value, place in _steps(code):
        last = [step.op for step in steps[-2:]]
        if op.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            outside = op == "LOAD_GLOBAL" or value in enclosed
            root = value if outside else f".{value}" if value in parameters else ""
            steps.append(_Step("PATH", (root,), place))
        elif op == "LOAD_ATTR" and last[-1:] == ["PATH"]:
            steps[-1] = _Step("PATH", (*steps[-1].value, value), place)
        elif op == "BINARY_SUBSCR" and last == ["PATH", "LOAD_CONST"]:
            steps[-2:] = [_Step("PATH", (*steps[-2].value, Key(steps[-1].value)), place)]
        else:
            steps.append(_Step(op, value, place))
    return steps


def _note_path(found: Uses, path: Path, before: _Step, after: list[_Step]) -> None:
    ops = " ".join(step.op for step in after)
    if ops.startswith(("STORE_ATTR", "COPY LOAD_ATTR")):
        found.assigned.add((*path, after[after[0].op == "COPY"].value))
    elif ops.startswith(("LOAD_CONST STORE_SUBSCR", "LOAD_CONST COPY COPY")):
        found.assigned.add((*path, Key(after[0].value)))
    elif re.match("LOAD_CONST LOAD_CONST (STORE_SLICE|BUILD_SLICE STORE_SUBSCR)", ops) and (
        after[0].value is after[1].value is None
    ):
        found.assigned.add((*path, Key(...)))
    elif ops.startswith(("PATH STORE_SUBSCR", "PATH COPY COPY")):
        found.grown.add(path)
    else:
        measured = before.op == "PATH" and before.value[-1] in _MEASURES and after[0][:2] == ("CALL", 1)
        found.read.add((*path, SHAPE) if measured else path)


def _arguments(call: _Step, before: list[_Step]) -> dict[int | str, Path]:
    keywords = before.pop().value if call.op == "CALL_KW" or before[-1].op == "KW_NAMES" else ()
    labels = [*range(call.value - len(keywords)), *keywords]
    arguments: dict[int | str, Path] = dict.fromkeys(labels, ())
    for label, step in zip(reversed(labels), reversed(before), strict=False):
        if step.op not in ("PATH", "LOAD_CONST"):
            break
        arguments[label] = step.value if step.op == "PATH" else ()
    return arguments


@functools.lru_cache(maxsize=1024)
def uses(code: CodeType) -> Uses:
    """The variables, and their attributes and keys, that ``code`` touches. An unclear write is a read."""
    found = Uses(set(), set(), set(), [], [], set())
    stores = ("STORE_FAST", "STORE_DEREF")
    rebound = {step.value for inner in _nested(code) for step in _steps(inner) if step.op in stores}
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - rebound
    for inner in _nested(code):
        enclosed = {*code.co_freevars} & {*inner.co_freevars}
        steps = _with_paths(
            inner, parameters if inner is code else parameters & {*inner.co_freevars}, enclosed
        )
        found.names.update(inner.co_names, (own for own in inner.co_consts if isinstance(own, str)))
        by_place: dict[Any, Path] = {}
        for i, (op, value, place) in enumerate(steps):
            if op == "PATH":
                by_place[place] = value  # a call starts at the same place in the source as its callee
                _note_path(found, value, steps[i - 1], steps[i + 1 : i + 5])
            elif op == "STORE_GLOBAL" or (op == "STORE_DEREF" and value in enclosed):
                found.assigned.add((value,))
            elif op in ("CALL", "CALL_KW"):
                arguments = _arguments(steps[i], steps[max(i - value - 2, 0) : i])
                found.calls.append(Call(by_place.pop(place, ("",)), arguments))
            elif op == "IMPORT_NAME":
                found.imports.append("." * steps[i - 2].value + value)
    return found


def _syntax(node: Any) -> Any:
    """A syntax tree without docstrings, and without the empty fields that new releases of Python add."""
    if isinstance(node, list):
        return [
            _syntax(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return node
    fields = {k: v for k, v in ast.iter_fields(node) if k not in _NO_EFFECT and v not in (None, [])}
    return type(node).__name__, [(name, _syntax(fields[name])) for name in sorted(fields)]


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> tuple[ast.AST, set[CodeType]]:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source), set(_nested(compile(source, "", "exec", dont_inherit=True)))


def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """The source of ``code``, unless there is none or the file has changed since it was run."""
    try:
        tree, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    if not any(_bytecode(c) == _bytecode(code) for c in compiled if c.co_firstlineno == code.co_firstlineno):
        return None
    places = {(line, column) for line, _, column, end in code.co_positions() if end}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(own.lineno for own in node.decorator_list)]) == code.co_firstlineno:
                return node
        elif (
            isinstance(node, ast.Lambda)
            and (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
            and (node.body.lineno, node.body.col_offset) in places
        ):
            return node
    return None


def _bytecode(code: Any) -> Any:
    """The operations, less what depends on the lines around them: how a module's function is called."""
    if not isinstance(code, CodeType):
        return sorted(map(ascii, code)) if isinstance(code, frozenset) else ascii(code)
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]
    return code.co_varnames, [
        (
            step.opname.replace("METHOD", "ATTR"),
            sum(o < step.argval for o in offsets) if step.opcode in dis.hasjrel else _bytecode(step.argval),
        )
        for step in steps
    ]


@functools.lru_cache(maxsize=1024)
def text(code: CodeType) -> str:
    """What ``code`` does, whatever its name, comments and layout. From source, it holds in any Python."""
    node = _definition(code)
    return ascii(_bytecode(code) if node is None else (_syntax(node.args), _syntax(node.body)))
