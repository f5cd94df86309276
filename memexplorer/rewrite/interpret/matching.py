"""Works out whether a value fits a pattern of a `match` statement."""

import ast
from typing import Any

from ...core.operands import Object
from ..graph import NotUnderstoodError, Plain
from .classes import Classes
from .members import as_tuple, fields_of


class Matching(Classes):
    """Tries patterns. One that it cannot decide makes the whole statement opaque."""

    def fits(self, pattern: ast.pattern, value: Any) -> Plain:
        """Returns whether a value fits a pattern, and assigns the names that the pattern has."""
        match pattern:
            case ast.MatchValue(tree):
                return self.truth(self.operate(tree, ast.Eq, [value, self.value(tree)]))
            case ast.MatchSingleton(constant):
                return self.truth(self.operate(pattern, ast.Is, [value, Plain(constant)]))
            case ast.MatchAs(inner, name):
                test = self.fits(inner, value) if inner else self.plain(True)
                if name and (test.value or not (test.is_known and test.is_steady)):
                    self._store(name, value)
                return test
            case ast.MatchOr(patterns):
                tests = [self.fits(each, value) for each in patterns]
                return self.plain(any(test.value for test in tests), tests)
            case ast.MatchSequence(patterns) if ast.MatchStar not in map(type, patterns):
                return self._fits_in_order(patterns, as_tuple(value))
            case ast.MatchClass():
                return self._fits_the_class(pattern, value)
        raise NotUnderstoodError

    def _all_fit(self, patterns: list[ast.pattern], values: Any) -> Plain:
        tests = [self.fits(*pair) for pair in zip(patterns, values, strict=True)]
        return self.plain(all(test.value for test in tests), tests, Plain(True))

    def _fits_in_order(self, patterns: list[ast.pattern], items: Any) -> Plain:
        if type(items) is Plain and type(items.value) is not range:
            return Plain(False, is_steady=items.is_steady)
        if type(items) not in (tuple, list) or id(items) in self.iterators:
            raise NotUnderstoodError
        return self._all_fit(patterns, items) if len(items) == len(patterns) else Plain(False)

    def _fits_the_class(self, pattern: ast.MatchClass, value: Any) -> Plain:
        test = self._do_isinstance(pattern, value, kind := self.value(pattern.cls))
        if not (test.value and (patterns := [*pattern.patterns, *pattern.kwd_patterns])):
            return test
        if type(kind) is not Object and not pattern.kwd_attrs:  # as in `int(count)`
            return self._all_fit(patterns, [value])
        if "__match_args__" in kind.attributes:
            raise NotUnderstoodError
        self.touch(value)
        names = [*list(fields_of(kind))[: len(pattern.patterns)], *pattern.kwd_attrs]
        return self._all_fit(patterns, [value.attributes[name] for name in names])
