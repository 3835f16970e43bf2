"""What a function's code says, and which outside variables it reads and changes."""

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# A variable, then attributes. The variable is "" if it is local, as ``self`` is.
Path = tuple[str, ...]
SHAPE = "<shape>"  # ends a path whose value is only measured

_MEASURES = {"len", "shape", "size", "zeros_like", "ones_like", "empty_like"}
_CHANGES = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_NO_EFFECT = {"ctx", "kind", "type_comment", "annotation", "returns", "decorator_list"}


class Uses(NamedTuple):
    read: frozenset[Path]
    assigned: frozenset[Path]
    filled: frozenset[Path]  # as by ``calls.append(x)`` or ``counts[key] += 1``


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=1024)
def uses(code: CodeType) -> Uses:
    """The global and enclosed variables, and their attributes, that ``code`` touches."""
    read, assigned, filled = set[Path](), set[Path](), set[Path]()
    for inner in _nested(code):
        steps = [s for s in dis.get_instructions(inner) if s.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
        by_place: dict[Any, Path] = {}
        for i, step in enumerate(steps):
            # An assignment starts at the same place in the source as the expression that it assigns into.
            place = step.positions and (step.positions.lineno, step.positions.col_offset)
            scope = step.opname.partition("_")[2]
            outside = scope == "GLOBAL" or (scope == "DEREF" and step.argval in code.co_freevars)
            if step.opname.startswith("LOAD") and (outside or scope.startswith(("FAST", "DEREF"))):
                path: Path = (step.argval if outside else "",)
                while (after := steps[i + len(path)]).opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    path += (after.argval,)
                by_place[place] = path
                if path[-1] in _CHANGES and len(path) > 1:
                    filled.add(path[:-1])
                measured = steps[i - 1].argval in _MEASURES and after.opname in ("CALL", "PRECALL")
                read.add((*path, SHAPE) if measured else path)
            elif step.opname.startswith("STORE") and outside:
                assigned.add((step.argval,))
            elif step.opname == "STORE_ATTR":
                assigned.add((*by_place.get(place, ("",)), step.argval))
            elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
                filled.add(by_place.get(place, ("",)))
    return Uses(frozenset(read), frozenset(assigned), frozenset(filled))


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
