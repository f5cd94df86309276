"""What a notebook's names may stand for, whichever cell gives them their meaning."""

import ast
import builtins
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from .text import FUNCTIONS, walk

# A cache of a fixed size would never hit in a notebook with more cells than that.
_tables = WeakKeyDictionary[ast.AST, Mapping[str, tuple[ast.AST, ...]]]()


def exported(module: str) -> frozenset[str] | None:
    """Returns the names that `from module import *` gives, or None if it is not loaded."""
    if module not in sys.modules:
        return None
    members = vars(sys.modules[module])
    return frozenset(members.get("__all__") or (n for n in members if not n.startswith("_")))


def _binders(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yields each name that a scope assigns, with the node that does it. `import *` gives "*"."""
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node.name, node
            shared = (n for n in walk(node) if isinstance(n, ast.Global))
            yield from ((name, n) for n in shared for name in n.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((a.asname or a.name.partition(".")[0], node) for a in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif not isinstance(node, ast.Lambda) and not hasattr(node, "generators"):
            pending += ast.iter_child_nodes(node)


def _by_name(scope: ast.AST) -> Mapping[str, tuple[ast.AST, ...]]:
    if scope not in _tables:
        found = defaultdict(list)
        for name, node in _binders(scope):
            found[name].append(node)
        _tables[scope] = {name: tuple(nodes) for name, nodes in found.items()}
    return _tables[scope]


class Meanings:
    """Finds what assigns a name in some scopes, such as cells' top levels or functions."""

    def __init__(self, scopes: Iterable[ast.AST]) -> None:
        self._tables = list(map(_by_name, scopes))

    def assignments(self, name: str) -> list[Any]:
        stars = (node for table in self._tables for node in table.get("*", ()))
        modules = ((node, exported(getattr(node, "module", None) or "")) for node in stars)
        own = [node for table in self._tables for node in table.get(name, ())]
        return own + [node for node, names in modules if names is None or name in names]

    def has_one_meaning(self, name: str) -> bool:
        """Whether all that assigns a name is one definition or import, however often repeated."""
        nodes = self.assignments(name)
        if any(isinstance(node, ast.Name | ast.Global) for node in nodes):
            return False
        return len(set(map(ast.dump, nodes))) <= 1


def is_replaced(name: str, namespace: Mapping[str, Any]) -> bool:
    """Whether a variable hides the builtin of that name."""
    return name in namespace and namespace[name] is not vars(builtins).get(name)


def is_patched(trees: Iterable[ast.AST], attribute: str) -> bool:
    """Whether anything assigns an attribute of this name, and so may replace a method."""
    nodes = (node for tree in trees for node in walk(tree) if isinstance(node, ast.Attribute))
    return any(node.attr == attribute and isinstance(node.ctx, ast.Store) for node in nodes)
