"""Finds the one place where the code sets a constant, and gives it another value there.

That may be a top-level name, a local of a function, a default argument or a field of a class.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...core.operands import Source
from .liveness import declared, parameters, reads
from .places import Locator
from .text import FUNCTIONS, Text, last_name, text_of, walk


class _Binding(NamedTuple):
    """A place that gives a name a value. A loop or an update has no expression for that value."""

    text: Text
    owner: Any  # the function, class or module whose name it is
    line: int
    value: ast.expr | None

    @property
    def scope(self) -> str:
        return str(getattr(self.owner, "name", ""))

    @property
    def is_derived(self) -> bool:
        """Whether it is worked out from a function's arguments, as `n = len(x)` is."""
        if self.value is None:
            return True
        given = parameters(self.owner) if isinstance(self.owner, FUNCTIONS) else set()
        is_a_length = not {"shape", "size", "len"}.isdisjoint(map(last_name, walk(self.value)))
        return is_a_length or not given.isdisjoint(reads(self.value))


def _values(target: ast.AST, value: ast.expr | None, name: str) -> Iterator[ast.expr | None]:
    """Yields the part of an assigned value that a name gets, or None where it has no own part."""
    if isinstance(target, ast.Name) and target.id == name:
        yield value
    elif isinstance(target, ast.Starred):
        yield from _values(target.value, None, name)
    elif isinstance(target, ast.Tuple | ast.List):
        items = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        is_paired = len(items) == len(target.elts) and ast.Starred not in map(type, items)
        for index, part in enumerate(target.elts):
            yield from _values(part, items[index] if is_paired else None, name)


def _assigned(statement: ast.AST, name: str) -> Iterator[ast.expr | None]:
    match statement:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _values(target, value, name)
        case ast.AnnAssign(
            target, _, ast.Call(callee, [], [ast.keyword("default", value), *_])
        ) if last_name(callee) == "field":
            yield from _values(target, value, name)
        case ast.AnnAssign(target, _, ast.expr() as value):
            yield from _values(target, value, name)
        case ast.AugAssign(target) | ast.For(target):
            yield from _values(target, None, name)


def _bindings(text: Text, name: str) -> Iterator[_Binding]:
    for statement in text.home:
        assert isinstance(statement, ast.stmt)
        for value in _assigned(statement, name):
            owner = text.scope(statement)
            is_global = isinstance(owner, FUNCTIONS) and name in declared(owner)
            yield _Binding(text, text.tree if is_global else owner, statement.lineno, value)
        if isinstance(statement, FUNCTIONS):
            args = statement.args
            last_first = zip(
                [*args.posonlyargs, *args.args][::-1], args.defaults[::-1], strict=False
            )
            for arg, default in (*last_first, *zip(args.kwonlyargs, args.kw_defaults, strict=True)):
                if default and arg.arg == name:
                    yield _Binding(text, statement, default.lineno, default)


class SizeSetting(NamedTuple):
    """A constant that one expression sets. `scope` names its function or class, if it has one."""

    source: Source
    scope: str
    name: str

    def tree_in(self, text: Text) -> ast.expr:
        """Returns the expression, in any version of the text."""
        own = (b for b in _bindings(text, self.name) if b.scope == self.scope and not b.is_derived)
        return next(binding.value for binding in own if binding.value)

    def put(self, value: int, edits: Mapping[Source, str]) -> dict[Source, str]:
        """Returns edited texts, with this value for the constant."""
        text = text_of(self.source, edits.get(self.source))
        edit = text.replace(self.tree_in(text), f"{value:_}" if value > 99_999 else str(value))
        return {**edits, self.source: text.between(0, len(text.text), [edit])}


def _places(bindings: list[_Binding], locate: Locator) -> str:
    ordered = sorted(bindings, key=lambda binding: binding.line)
    return " and ".join(str(locate(binding.text, binding.line)) for binding in ordered[:3])


def find(sources: Iterable[Source], path: str, locate: Locator) -> SizeSetting:
    """Returns the constant `N` or `main.N`. It raises ValueError unless just one place sets it.

    A plain name is the top-level one, if there is any.
    """
    scope, _, name = path.rpartition(".")
    found = [b for s in sources for b in _bindings(text_of(s), name) if scope in ("", b.scope)]
    if not found:
        raise ValueError(
            f"no cell that has run assigns `{path}`, or has it as a default; "
            "give the size a name, as in `N = 1000`"
        )

    by_owner = defaultdict[ast.AST, list[_Binding]](list)
    for binding in found:
        by_owner[binding.owner].append(binding)
    groups = [own for own in by_owner.values() if not all(b.is_derived for b in own)]
    if not groups:
        raise ValueError(
            f"`{path}` is not a constant, but is worked out on {_places(found, locate)}"
        )
    groups = [own for own in groups if not own[0].scope][:1] or groups
    first = groups[0][0]
    if len(options := sorted({f"`{own[0].scope}.{name}`" for own in groups})) > 1:
        raise ValueError(f"`{path}` is set in more than one place; ask for {' or '.join(options)}")
    if len(all_of_them := [binding for own in groups for binding in own]) > 1:
        raise ValueError(f"`{path}` is assigned more than once, on {_places(all_of_them, locate)}")
    return SizeSetting(first.text.source, first.scope, name)
