"""Runs `with` statements, which may switch streams or catch errors."""

import ast
from typing import Any

from ...core.operands import Role
from ..code.text import last_name
from ..graph import Access, Plain
from . import escape
from .lazy import may_swallow
from .machine import Body
from .members import role_of
from .modules import Imports
from .objects import special


def names_of(errors: list[ast.expr]) -> set[str]:
    return {last_name(part) for error in errors for part in getattr(error, "elts", [error])}


class Managers(Imports):
    """Follows the user's own context managers, and notes what the others may do."""

    _handled: frozenset[str] = frozenset()  # the errors that the code around this point catches

    def _run_with(self, statement: ast.With, position: int = 0) -> None:
        if position == len(statement.items):
            self.block(statement.body, self.visit)
            return
        item = statement.items[position]
        tree, manager, outer = item.context_expr, self.value(item.context_expr), self._handled

        def body(entered: Any) -> None:
            if item.optional_vars:
                self.assign(item.optional_vars, entered)
            self._run_with(statement, position + 1)

        try:
            if role_of(manager) is Role.MANAGER:
                self.manage(tree, manager, body)
            elif (enter := special(manager, "enter")) and (leave := special(manager, "exit")):
                self._handled |= {"BaseException"} if may_swallow(leave) else set()
                entered = self.implicitly(tree, enter)
                try:
                    body(entered)
                finally:
                    self.implicitly(tree, leave, *[Plain(None, is_steady=False)] * 3)
            else:
                self._within(item, manager, body)
        finally:
            self._handled = outer

    def _within(self, item: ast.withitem, manager: Any, body: Body) -> None:
        """Runs the body of `with` on a context manager that we do not follow."""
        outer, entered = (self.stream, self.device), manager
        self.switch_devices(manager)
        if escape.may_switch_streams(manager) or self.device != outer[1]:
            self.opaque(self.visit.statement, manager, access=Access.ANYTHING)
            self.stream = item
        if item.optional_vars and id(manager) not in self.lazy:
            entered = self.opaque(item.optional_vars, manager, path=escape.path_of(manager))
        match item.context_expr:
            case ast.Call(callee, errors) if ast.unparse(callee).endswith(("suppress", "raises")):
                self._handled |= names_of(errors)
        try:
            body(entered)
        finally:
            if self.stream is item:
                self.stream, self.device = outer
