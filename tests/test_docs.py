"""The manual's examples run, and it names everything public."""

import re

import pytest
from support import ROOT

import memexplorer as mx
from memexplorer.notebook.arguments import CELL, LINE

PAGES = {path.name: path.read_text() for path in ROOT.glob("docs/*.md")}
EXAMPLES = [
    code
    for page in PAGES.values()
    for code in re.findall(r"```python\n(.*?)```", page, re.S)
    if "import memexplorer" in code
]


@pytest.mark.host
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples_run(kernel, code, tmp_path):
    assert kernel.run(f"import os; os.chdir({str(tmp_path)!r})\n{code}").status == "ok"


def test_the_reference_is_complete():
    commands = re.findall(r"^ {4}(\w+) ", LINE.format_help(), re.M)
    flags = re.findall(r"--[\w-]+", CELL.format_usage())
    assert len(commands) > 10
    assert [
        word for word in (*mx.__all__, *commands, *flags) if word not in PAGES["reference.md"]
    ] == []


def test_links_lead_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#]+)", path.read_text()):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
