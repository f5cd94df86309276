"""A cell's or a file's text, with its tree."""

from memexplorer.core.operands import Source
from memexplorer.rewrite.code.text import text_of


def test_a_warning_about_the_syntax_is_not_repeated(recwarn):
    assert text_of(Source("old.py", r'pattern = "\d, once"')).tree.body
    assert not recwarn
