"""A part imports only from those above it."""

import ast

from support import ROOT

ORDER = ["core", "sources", "diagnose", "rewrite", "actions", "views", "api", "notebook"]


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def test_imports_point_upwards():
    files = [
        (i, path)
        for i, part in enumerate(ORDER)
        for path in ROOT.glob(f"memexplorer/{part}/**/*.py")
    ]
    assert len(files) > 20
    for rank, path in files:
        for name in imports(path):
            if name[0] == "memexplorer":
                assert name[1] in ORDER[: rank + 1], f"{path} imports {'.'.join(name)}"
            assert name[0] != "IPython" or ORDER[rank] in ("views", "notebook"), path
            assert name[0] not in ("cupy", "torch"), f"{path} imports {name[0]} before the user"
