"""A hash of a function's code that only a change to the code changes.

It is made from the syntax tree, which Python's versions share, and not from bytecode. A file's text
counts only if it compiles to the code that is running.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import linecache
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from noetic_otel._ledger import classes, identity

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_UNCOUNTED = ("ctx", "kind", "type_comment")
# Since Python 3.12 these are no scopes of their own.
_COMPREHENSION = re.compile(r"<(list|set|dict)comp>\.")
_parsing = threading.Lock()
_texts: dict[str, list[_Text]] = {}
"""By file, each text that it has been seen to have, the newest last."""


def innermost(function: Any) -> FunctionType | None:
    """The Python function behind decorators, partials, bound methods and callable objects."""
    for _ in range(100):
        if inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif isinstance(function, FunctionType):
            return function
        elif callable(function) and not inspect.isroutine(function):
            function = type(function).__call__
        else:
            break
    return None


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def name_of(function: FunctionType) -> str:
    module = classes.module_name(function.__globals__.get("__name__") or "__main__")
    return f"{module}:{_COMPREHENSION.sub('', function.__code__.co_qualname)}"


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code and all that is defined in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested(each)


def hasher(function: FunctionType | None) -> Callable[[], str]:
    """Reads the function's file now, before it can be edited, and leaves parsing it for later."""
    if function is None or is_ours(code := function.__code__):
        return str
    loader = function.__globals__.get("__loader__")
    # An import hook, such as pytest's, compiles something else than the text.
    hooked = hasattr(loader, "exec_module") and not type(loader).__module__.startswith("_frozen")
    return _hasher(id(code), code, hooked and not isinstance(loader, type))


@functools.lru_cache(maxsize=4096)
def _hasher(_address: int, code: CodeType, hooked: bool) -> Callable[[], str]:
    file = code.co_filename
    # An inner function is as old as its module, however late it is defined.
    known = file in _texts and "<locals>" in code.co_qualname
    texts = _texts[file][::-1] if known else _read(file)

    @functools.cache
    def work_out() -> str:
        for found in (texts, None):
            for text in _read(file) if found is None else found:
                if node := text.node_of(code, hooked):
                    return _hash(node)
        return _short(_compiled(code))

    return work_out


def hashes_in_source(name: str, *, whole: bool = False) -> frozenset[str]:
    """The hashes of the functions that have this ``module:qualname``. Nothing is imported.

    With ``whole``, they cover its decorators too, and any function that it is defined in.
    """
    module, _, qualified = name.partition(":")
    file = _file_of(module)
    if file is None or file.startswith(_PACKAGE):
        return frozenset()
    imported = module in sys.modules or module == classes.module_name("__main__")
    text = _texts[file][-1] if imported and file in _texts else _read(file)[0]
    return text.hashes(qualified.partition(".<locals>")[0] if whole else qualified, whole)


def _file_of(module: str) -> str | None:
    loaded = sys.modules.get("__main__" if module == classes.module_name("__main__") else module)
    if loaded is not None:
        return getattr(loaded, "__file__", None)
    with contextlib.suppress(ImportError, ValueError):
        # Given a dotted name, find_spec would import the packages above it.
        top, *rest = module.split(".")
        spec = importlib.util.find_spec(top)
        for part in rest:
            folders = list((spec and spec.submodule_search_locations) or ())
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        return spec.origin if spec and spec.has_location else None
    return None


def _read(file: str) -> list[_Text]:
    """The file's texts, today's first."""
    linecache.checkcache(file)
    lines, texts = linecache.getlines(file), _texts.setdefault(file, [])
    if not texts or (texts[-1].lines is not lines and texts[-1].lines != lines):
        texts[:] = [*texts[-3:], _Text(lines)]
    return texts[::-1]


class _Text:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._hashes: dict[tuple[str, bool], frozenset[str]] = {}

    @functools.cached_property
    def _functions(self) -> dict[str, list[tuple[CodeType, Any]]]:
        """By qualified name, each function's code with the nodes that it may have come from."""
        try:
            with _parsing, warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(self.lines))
                module = compile(tree, "", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):
            return {}
        nodes: dict[tuple[str, int], list[Any]] = {}
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS):
                first = [*getattr(node, "decorator_list", ()), node][0].lineno
                nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
        found: dict[str, list[tuple[CodeType, Any]]] = {}
        for code in nested(module):
            if candidates := nodes.get((code.co_name, code.co_firstlineno)):
                name = _COMPREHENSION.sub("", code.co_qualname)
                found.setdefault(name, []).append((code, _choose(candidates, code)))
        return found

    def node_of(self, code: CodeType, hooked: bool) -> Any:
        namesakes = self._functions.get(_COMPREHENSION.sub("", code.co_qualname), [])
        here = [each for each in namesakes if each[0].co_firstlineno == code.co_firstlineno]
        same = [node for other, node in here if other == code]
        return same[0] if same else here[0][1] if hooked and len(here) == 1 else None

    def hashes(self, qualified: str, whole: bool) -> frozenset[str]:
        if (qualified, whole) not in self._hashes:
            nodes = ([node] if whole else node for _, node in self._functions.get(qualified, ()))
            self._hashes[qualified, whole] = frozenset(map(_hash, nodes))
        return self._hashes[qualified, whole]


def _choose(nodes: list[Any], code: CodeType) -> Any:
    """Of the lambdas on one line, the innermost that holds the code and as many lambdas."""
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]
    lambdas = sum(each.co_name == "<lambda>" for each in nested(code)) - 1
    for node in reversed(nodes) if len(nodes) > 1 else ():
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        inside = sum(isinstance(each, ast.Lambda) for each in ast.walk(node.body))
        if not spans:
            # Python 3.12 gives no columns for a lambda that returns a constant.
            alone = compile(ast.Expression(node), "", "eval").co_consts[0]
            if ascii(getattr(alone, "co_consts", None)) == ascii(code.co_consts):
                return node
        elif inside == lambdas and all(start <= first and last <= end for first, last in spans):
            return node
    return nodes[0]


def _hash(function: Any) -> str:
    # A flat list, since a long chain of operators is a very deep tree.
    words: list[Any] = []
    pending = [function]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.JoinedStr):
            node = _joined(node)
        if isinstance(node, ast.Constant):
            words.append(hex(node.value) if type(node.value) is int else [node.value])
        elif isinstance(node, list):
            items = [item for item in node if not _does_nothing(item)]
            words.append(len(items))
            pending += items
        elif isinstance(node, ast.AST):
            # What newer versions of Python add is empty in code that the older ones can run.
            parts = {
                name: part
                for name, part in sorted(ast.iter_fields(node))
                if part is not None and part != [] and name not in _UNCOUNTED
            }
            if node is function:
                parts.pop("decorator_list", None)
            words.append((type(node).__name__, *parts))
            pending += parts.values()
        else:
            words.append([node])
    return _short(words)


def _does_nothing(node: Any) -> bool:
    constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return constant or isinstance(node, ast.Pass)


def _joined(node: ast.JoinedStr) -> Any:
    """Versions of Python cut an f-string's text into different pieces."""
    pieces: list[Any] = [""]
    for piece in node.values:
        if isinstance(piece, ast.Constant):
            pieces[-1] += piece.value
        else:
            pieces += [piece, ""]
    return pieces if len(pieces) > 1 else ast.Constant(pieces[0])


def _compiled(part: Any) -> Any:
    if isinstance(part, frozenset):
        return sorted(map(ascii, part))
    if not isinstance(part, CodeType):
        return hex(part) if type(part) is int else part
    steps = [
        (each.opname, _compiled(part.co_consts[each.arg or 0]))
        if each.opcode in dis.hasconst
        else (each.opname, each.argval)
        for each in dis.get_instructions(part)
        if each.opname != "NOP"
    ]
    return [steps, part.co_varnames, part.co_exceptiontable]


def _short(described: Any) -> str:
    return identity.fingerprint(ascii(described).encode()).hex()[:12]
