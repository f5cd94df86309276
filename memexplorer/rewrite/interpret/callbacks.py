"""Starts inside a function of the user's that a library calls, as an optimizer calls its cost.

The record shows which function it was, and what it was given. The library's call stays opaque.
"""

import ast
from typing import Any

from ...core.operands import Object, Role
from ..code.text import first_line_of, walk
from ..graph import Access, Array, Closure, Method, Unknown, parts
from . import escape
from .evidence import origin
from .frames import Exit
from .machine import FAILURES, buffers_in
from .members import role_of
from .standard import Standard

_CALLS = 3  # how often we take the function to be called
_MOST_VALUES = 500  # that are searched for functions


def _callees(given: Any) -> list[tuple[Closure, list[Any]]]:
    """Returns the functions that code with these values can call, each with its first arguments."""
    values, found = parts(given), list[tuple[Closure, list[Any]]]()
    for x in values:
        if type(x) is Unknown and len(values) < _MOST_VALUES:
            values += parts(x.sources)
        elif type(x) is Closure:
            found.append((x, []))
        elif type(x) is Object and x.kind:
            methods = (each for each in x.kind.attributes.values() if type(each) is Closure)
            found += ((method, [x]) for method in methods)
    return sorted(found, key=lambda pair: not pair[1])  # a method is better with its owner


def _is_bound(value: Any) -> bool:
    """Whether a value is a bound method, as the text or the record gives one."""
    return type(value) is Method or (role_of(value) is Role.PARTIAL and not value.given[0][1:])


class Callbacks(Standard):
    """Follows one call of the function in which an unknown call reached its highest."""

    def call_unknown(self, tree: ast.Call, given: list[Any], access: Access, path: str) -> Any:
        """Adds the opaque node for a call. `given` has its callee and its arguments."""
        if not (entered := self._call_back(tree, given)):
            return self.opaque(tree, *given, access=access, path=path)
        graph, (function, result) = self.graph, entered
        followed = [each.tree for each in escape.functions_of(function)]
        names = {getattr(each, "name", "") for each in followed}
        if not any(type(x) is Object for x in parts([x for x in given if not _is_bound(x)])):
            names |= {".", "__call__"}  # it has a method, but not the object
        names -= graph.loose
        met = graph.met.intersection(node for each in followed for node in walk(each))
        self.escape(result, access | escape.HOLDS)
        value = self.opaque(tree, *given, result, access=access | Access.WRITES, path=path)
        graph.loose -= names
        graph.met |= met | ({tree.func} if function in escape.functions_of(given[0]) else set())
        return value

    def _call_back(self, tree: ast.Call, given: Any) -> tuple[Closure, Any] | None:
        """Returns the function that was followed and its result, if there is one."""
        evidence, key = self.evidence, origin(self.frame, tree)
        if key not in evidence.costs or self.is_aside or self.is_asserting:
            return None
        callees, cost = _callees(given), evidence.costs[key]
        if evidence.is_learning and cost.callback:
            file, line = evidence.line_of(*cost.callback)
            for index, (function, _) in enumerate(callees):
                lines = range(first_line_of(function.tree), (function.tree.end_lineno or 0) + 1)
                if function.text.source.file == file and line in lines:
                    evidence.callbacks[key] = (index, 0)
                    break
        index, held = evidence.callbacks.get(key, (len(callees), 0))
        if index >= len(callees):
            return None
        node = self.node("loop", tree)
        own = self.buffer(evidence.library, 0, node)  # what the library holds meanwhile
        result = self._enter(tree, *callees[index], given)
        if evidence.is_learning:
            held = max(cost.high - self._rise(node.time), 0)
            evidence.callbacks[key] = (index, held)
        own.size, own.last, own.access, own.escapes = held, self.now - 1, Access.ANYTHING, node.time
        return None if result is None else (callees[index][0], result)

    def _enter(self, tree: ast.Call, function: Closure, first: list[Any], given: Any) -> Any:
        spec, key = function.tree.args, origin(self.frame, tree)
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)][len(first) :]
        every = (*names, *(arg.arg for arg in spec.kwonlyargs))
        named = {name: self.unknown((key, "argument", name)) for name in every}
        self.escape([named, [x for x in parts(given) if type(x) is Array]], escape.HOLDS)
        self.graph.sampled.update(buffers_in(named))  # its other calls may be given other arrays
        args = [*first, *(named.pop(name) for name in names[: len(spec.posonlyargs)])]
        self.shifts.may_run([function])
        weight, self.weight = self.weight, self.weight * _CALLS
        try:
            return self.call_function(function, args, named)
        except (Exit, *FAILURES):
            return None
        finally:
            self.weight = weight

    def _rise(self, start: int) -> int:
        """Returns the most bytes that the nodes since a time have needed at once."""
        made = [buffer for buffer in self.graph.buffers if buffer.born >= start and buffer.size]
        levels = (
            node.workspace + sum(b.size for b in made if b.born <= node.time <= b.last)
            for node in self.graph.nodes[start:]
            if node.allocated or node.workspace
        )
        return max(levels, default=0)
