"""A part imports only from those above it, and the rules of style that ruff cannot hold."""

import ast
import graphlib
import re
from collections import Counter

from support import ROOT

PLANNER = ["code", "graph", "ops", "interpret", "model", "passes", "verify", "plan"]
ORDER = ["core", "sources", "diagnose", "rewrite", "actions", "views", "api", "notebook"]
TREES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text())
    for part in ORDER
    for path in ROOT.glob(f"memexplorer/{part}/**/*.py")
}


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module[: -node.level] if node.level else ()
            inner = node.module.split(".") if node.module else []
            yield from ((*base, *inner, alias.name) for alias in node.names)


def test_imports_point_upwards():
    assert len(TREES) > 200
    for module in TREES:
        for name in imports(module):
            if name[0] == "memexplorer":
                assert ORDER.index(name[1]) <= ORDER.index(module[1]), (module, name)
            if name[:2] == module[:2] == ("memexplorer", "rewrite"):
                assert PLANNER.index(name[2]) <= PLANNER.index(module[2]), (module, name)
            assert name[0] != "IPython" or module[1] in ("views", "notebook"), module
            assert name[0] not in ("cupy", "torch"), f"{module} imports {name[0]} before the user"


def test_no_imports_form_a_circle():
    def own(name):
        return next((n for n in (name, name[:-1], (*name[:-1], "__init__")) if n in TREES), None)

    graph = {module: set(map(own, imports(module))) - {None, module} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    counts = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def is_a_condition(node):
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("bool" | "any" | "all")):
            return True
        case ast.Call(inner):
            return is_a_condition(inner)
        case ast.Name(name) | ast.Attribute(_, name):
            return bool(re.match("_?(is|has|may|can)_", name))
    return False


def test_nothing_is_multiplied_by_a_condition():
    assert is_a_condition(ast.parse("x.is_cell", mode="eval").body)
    products = [
        (module, node.lineno)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if is_a_condition(node.left) or is_a_condition(node.right)
    ]
    assert products == []
