"""A part imports only from those above it, and the rules of style that ruff cannot hold."""

import ast
import graphlib
import re
from collections import Counter

import pytest
from support import ROOT

from memexplorer.diagnose.holders import collector_off

PLANNER = ["code", "graph", "ops", "interpret", "model", "passes", "verify", "plan"]
ORDER = ["core", "sources", "diagnose", "rewrite", "actions", "views", "api", "notebook"]


@pytest.fixture(scope="module")
def trees():
    """They are not kept, since every later search for holders would walk them."""
    paths = (path for part in ORDER for path in ROOT.glob(f"memexplorer/{part}/**/*.py"))
    with collector_off():  # it would go through the suite's whole heap again and again
        return {p.relative_to(ROOT).with_suffix("").parts: ast.parse(p.read_text()) for p in paths}


def imports(trees, module):
    for node in ast.walk(trees[module]):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module[: -node.level] if node.level else ()
            inner = node.module.split(".") if node.module else []
            yield from ((*base, *inner, alias.name) for alias in node.names)


def test_imports_point_upwards(trees):
    assert len(trees) > 200
    for module in trees:
        for name in imports(trees, module):
            if name[0] == "memexplorer":
                assert ORDER.index(name[1]) <= ORDER.index(module[1]), (module, name)
            if name[:2] == module[:2] == ("memexplorer", "rewrite"):
                assert PLANNER.index(name[2]) <= PLANNER.index(module[2]), (module, name)
            assert name[0] != "IPython" or module[1] in ("views", "notebook"), module
            assert name[0] not in ("cupy", "torch"), f"{module} imports {name[0]} before the user"


def is_data(trees, name):
    """Whether an imported name is a constant, a named tuple, an enumeration or a dataclass."""
    for node in getattr(trees.get(name[:-1]), "body", ()):
        match node:
            case ast.ClassDef(own, bases) if own == name[-1]:
                marks = " ".join(map(ast.unparse, [*bases, *node.decorator_list]))
                return bool(re.search(r"\b(NamedTuple|Enum|dataclass)\b", marks))
            case ast.Assign([target]) if name[-1].isupper():
                if name[-1] in re.findall(r"\w+", ast.unparse(target)):
                    return True
    return False


def searches(trees, module):
    """Returns the imports with which a module could start the planner or a search for holders."""
    return [
        name
        for name in imports(trees, module)
        if (name[:2] == ("memexplorer", "rewrite") and not is_data(trees, name))
        or name[1:3] in (("diagnose", "findings"), ("diagnose", "naming"))
        or name[1:] == ("diagnose", "holders", "look")
    ]


def test_views_import_only_data_from_the_planner(trees):
    assert [name for m in trees if m[1] == "views" for name in searches(trees, m)] == []


def test_a_view_that_could_start_a_search_is_noticed(trees):
    view = ("memexplorer", "views", "new")
    for line in (
        "from ..rewrite.plan.findings import proposal_for",
        "from ..rewrite.plan import findings",
        "from ..rewrite.plan.planner import CellPlanner",
        "import memexplorer.rewrite.plan.recent",
        "def draw():\n    from ..rewrite.plan.recent import scope_of",
        "from ..diagnose.holders import look",
    ):
        assert searches(trees | {view: ast.parse(line)}, view), line


def test_no_imports_form_a_circle(trees):
    def own(name):
        return next((n for n in (name, name[:-1], (*name[:-1], "__init__")) if n in trees), None)

    graph = {module: set(map(own, imports(trees, module))) - {None, module} for module in trees}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(trees)


def test_no_two_classes_share_a_name(trees):
    classes = (node for tree in trees.values() for node in tree.body)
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


def test_nothing_is_multiplied_by_a_condition(trees):
    assert is_a_condition(ast.parse("x.is_cell", mode="eval").body)
    products = [
        (module, node.lineno)
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if is_a_condition(node.left) or is_a_condition(node.right)
    ]
    assert products == []
