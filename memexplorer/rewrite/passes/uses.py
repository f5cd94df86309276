"""Finds every use of a variable, for the passes that give it another form and respell each use."""

import ast
from collections.abc import Iterable
from typing import Any

from ..code.emit import BlockedError, code_of
from ..code.liveness import mentions
from ..code.text import Edit, Lines, walk
from ..graph import Visit
from .site import Site
from .spelling import deleting
from .steps import is_displayed, names_in, visits_below, with_inner


class Occurrences:
    """The statement that assigns some variables, and all the later mentions of them in its block.

    It raises if any other code may read their values, or if a mention has not been followed.
    """

    def __init__(self, site: Site, maker: Visit, names: Iterable[str]) -> None:
        self.names, self.text = sorted(names), maker.text
        later = visits_below(maker)
        users = [visit for visit in later if mentions(visit.statement) & {*self.names}]
        if not users or mentions(getattr(maker.statement, "value", maker.statement)) & {*names}:
            raise BlockedError
        self.visits = [maker, *later[: later.index(users[-1]) + 1]]
        self.statements = [visit.statement for visit in self.visits]
        self._inner = [each for user in users for each in with_inner(user)]
        trees = [tree for statement in self.statements for tree in walk(statement)]
        self._parents = {child: tree for tree in trees for child in ast.iter_child_nodes(tree)}
        self.found = [use for user in users for use in names_in(user.statement, *self.names)]
        if any(self.text.of(use) != use.id for use in self.found):  # as in some f-strings
            raise BlockedError
        self._is_top_level, liveness = site.is_top_level(maker), site.liveness(maker)
        self._refuse_other_readers(site, later[-1].statement)
        self.is_a_result = any(liveness.is_needed(name, self.statements) for name in self.names)

    def _refuse_other_readers(self, site: Site, last_followed: ast.stmt) -> None:
        block = self.text.home[self.statements[0]][1]
        unseen = block[block.index(last_followed) + 1 :]
        for name in self.names:
            is_seen = not any(name in mentions(statement) for statement in unseen)
            if not is_seen or self._is_read_outside(site, name):
                raise BlockedError(f"other code may read `{name}`")

    def _is_read_outside(self, site: Site, name: str) -> bool:
        """Whether code may read a variable after these statements, or after a jump out of them."""
        liveness, scope = site.liveness(self.visits[0]), self.text.scope(self.statements[0])
        own = {tree for statement in self.statements for tree in walk(statement)}
        may_jump = any(isinstance(tree, ast.Break | ast.Continue) for tree in own)
        if may_jump and not own.issuperset(names_in(scope, name)):
            return True
        return liveness.read_after(name, self.statements[-1])

    def parent(self, tree: ast.AST) -> Any:
        return self._parents[tree]

    def visits_of(self, tree: ast.AST) -> list[Visit]:
        """Returns the visits that evaluated an expression, and raises if none did."""
        if not (found := [visit for visit in self._inner if tree in visit.values]):
            raise BlockedError
        return found

    def values(self, tree: ast.AST) -> list[Any]:
        """Returns an expression's value in each turn that was followed."""
        return [visit.values[tree] for visit in self.visits_of(tree)]

    def below_the_maker(self, edits: list[Edit]) -> Lines:
        """Returns the lines from below the first statement to the last, with some edits made."""
        first, last = (self.statements[i].end_lineno or 0 for i in (0, -1))
        return Lines(first + 1, last + 1, self.text.span(first + 1, last, edits))

    def code(self, edits: list[Edit], *leftovers: str) -> str:
        """Returns the statements with some edits made. At the top level it deletes `leftovers`."""
        code = code_of(self.text, self.statements, edits)
        if not (self._is_top_level and leftovers):
            return code
        if is_displayed(self.text, self.statements[-1]):
            raise BlockedError
        return f"{code}\n{deleting(*leftovers)}"
