"""Works out whether a value fits a pattern of a `match` statement."""

import ast
from typing import Any

from ...core.operands import Object, Variables
from ..graph import NotUnderstoodError, Plain
from .classes import Classes
from .members import as_tuple, fields_of


def _is_sure(test: Plain) -> bool:
    return test.is_known and test.is_steady


def _may_hold(test: Plain) -> bool:
    return test.value or not _is_sure(test)


class Matching(Classes):
    """Tries patterns. One that it cannot decide makes the whole statement opaque."""

    def try_pattern(self, pattern: ast.pattern, value: Any) -> Plain:
        """Returns whether a value fits a pattern. Its names are assigned only if all of it fits."""
        names: Variables = {}
        test = self._fits(pattern, value, names)
        for name, new in names.items() if _may_hold(test) else ():
            old = None if _is_sure(test) else self.frame.locals.get(name)
            self._store(name, self.with_doubt(new, old))
        return test

    def _fits(self, pattern: ast.pattern, value: Any, names: Variables) -> Plain:
        match pattern:
            case ast.MatchValue(tree):
                return self.truth(self.operate(tree, ast.Eq, [value, self.value(tree)]))
            case ast.MatchSingleton(constant):
                return self.truth(self.operate(pattern, ast.Is, [value, Plain(constant)]))
            case ast.MatchAs(inner, name):
                names |= {name: value} if name else {}
                return self._fits(inner, value, names) if inner else self.plain(True)
            case ast.MatchOr(patterns):
                return self._fits_any(patterns, value, names)
            case ast.MatchSequence(patterns):
                return self._fits_in_order(patterns, as_tuple(value), names)
            case ast.MatchClass():
                return self._fits_the_class(pattern, value, names)
        raise NotUnderstoodError

    def _fits_any(self, patterns: list[ast.pattern], value: Any, names: Variables) -> Plain:
        tests = []
        for pattern in patterns:
            own: Variables = {}
            tests.append(test := self._fits(pattern, value, own))
            if own and not _is_sure(test):
                raise NotUnderstoodError
            if test.value and _is_sure(test):
                names |= own
                break
        return self.plain(any(test.value for test in tests), tests)

    def _all_fit(self, patterns: list[ast.pattern], values: Any, names: Variables) -> Plain:
        tests = [self._fits(*pair, names) for pair in zip(patterns, values, strict=True)]
        return self.plain(all(test.value for test in tests), tests, Plain(True))

    def _fits_in_order(self, patterns: list[ast.pattern], items: Any, names: Variables) -> Plain:
        if type(items) is Plain and type(items.value) is not range:
            return Plain(False, is_steady=items.is_steady)
        is_listed = type(items) in (tuple, list) and id(items) not in self.iterators
        if not is_listed or ast.MatchStar in map(type, patterns):
            raise NotUnderstoodError
        return (
            self._all_fit(patterns, items, names) if len(items) == len(patterns) else Plain(False)
        )

    def _fits_the_class(self, pattern: ast.MatchClass, value: Any, names: Variables) -> Plain:
        test = self._do_isinstance(pattern, value, kind := self.value(pattern.cls))
        if not (test.value and (patterns := [*pattern.patterns, *pattern.kwd_patterns])):
            return test
        if type(kind) is not Object and not pattern.kwd_attrs:  # as in `int(count)`
            return self._all_fit(patterns, [value], names)
        if "__match_args__" in kind.attributes:
            raise NotUnderstoodError
        self.touch(value)
        keys = [*list(fields_of(kind))[: len(pattern.patterns)], *pattern.kwd_attrs]
        return self._all_fit(patterns, [value.attributes[key] for key in keys], names)
