"""Guards are values, which are spelt once and merged without reading them back."""

import ast
import re

import numpy as np
import pytest
from support.cells import unchecked

from memexplorer.rewrite.code.assertion import Asserts
from memexplorer.rewrite.code.conditions import Need
from memexplorer.rewrite.code.placing import Passable, gathered, with_edits
from memexplorer.rewrite.code.text import WIDTH, Text
from memexplorer.rewrite.passes import guards

VALUES = {"a": np.ones((2, 3), "f4"), "b": np.ones((2, 3), "f4"), "m": np.ones((1, 2), "i1").T}
VALUES |= {"np": np, "may_overlap": np.may_share_memory, "n": 2, "k": 0.5, "none": None}
VALUES |= {"narrow": "f4", "text": str, "huge": 1e9, "zero": 0, "f": np.ones((3, 2)).T}
# For each need: its argument, a subject that meets it, and one that does not.
SUBJECTS = {
    Need.TYPE: ("np.ndarray", "a", "n"),
    Need.CLASS_NAME: ("ndarray", "a", "n"),
    Need.DTYPE: ("float32", "a", "m"),
    Need.SAME_DTYPE: ("b", "a", "m"),
    Need.DTYPE_KIND: ("f", "a", "m"),
    Need.NOT_WIDENED: ("k", "a", "m"),
    Need.NUMBER_DTYPE: ("float64", "k", "n"),
    Need.FLOAT: ("", "k", "n"),
    Need.NAMES_DTYPE: ("float32", "narrow", "text"),
    Need.NAMES_NUMBERS: ("", "narrow", "text"),
    Need.RANK: (2, "a", "a[0]"),
    Need.SCALAR: ("", "k", "a"),
    Need.SAME_SHAPE: ("b", "a", "m"),
    Need.SAME_LENGTH: ("len(b)", "len(a)", "a.shape[1]"),
    Need.SHAPE: ((2, 3), "a", "m"),
    Need.LENGTH: ("len(a)", "n", "zero"),
    Need.MORE_THAN: (0, "n", "zero"),
    Need.AT_LEAST: (2, "n", "zero"),
    Need.AT_MOST: (2, "n", "huge"),
    Need.WITHIN: (2, "n", "-n"),
    Need.NO_UNIT_AXIS: ("", "a", "m"),
    Need.C_ORDER: ((0, 1), "a", "f"),
    Need.APART: ("b", "a", "b.T"),
    Need.APART_ON_GPU: ("b", "a", "b.T"),
    Need.VALUE: ("2", "n", "k"),
    Need.NONE: ("", "none", "n"),
    Need.POSITIVE: ("", "n", "zero"),
    Need.FINITE: ("", "huge", "-np.inf"),
    Need.NOT_TINY: ("", "-k", "zero"),
    Need.NOT_HUGE: ("", "k", "-huge"),
}


def test_each_need_tells_its_subjects_apart():
    for need in Need:
        argument, right, wrong = SUBJECTS[need]
        exec(Asserts().write([need.of(right, argument, xp="np")]), dict(VALUES))
        both = [need.of(subject, argument, xp="np") for subject in (wrong, right)]
        with pytest.raises(AssertionError, match=r"needs? [a-z0-9]"):
            exec(Asserts().write(both), dict(VALUES))


def test_a_guard_keeps_each_condition_for_those_that_join_it():
    asserts = Asserts()
    conditions = [*(Need.RANK.of(name, 2) for name in "abcd"), Need.WITHIN.of("k", "len(a)")]
    (guard,) = ast.parse(asserts.write(conditions, may_fold=True)).body
    assert asserts.conditions_in(guard) == conditions
    assert not asserts.conditions_in(*ast.parse("assert a.ndim == 2").body)


@pytest.mark.parametrize("xp", ["numpy"], indirect=True)
@pytest.mark.parametrize("wrong", [Need.RANK.of("x", 7), Need.RANK.of("typo", 1)])
def test_a_wrong_guard_is_our_fault(case, monkeypatch, wrong):
    made = case("y = cp.exp(cp.sin(x) + 1)")
    monkeypatch.setattr(guards, "plain_types", lambda *_: [wrong])
    assert not unchecked(made.report, "reuse").edits
    assert wrong.code in made.scope.faults[0]
    made.scope.faults.clear()


def placed(code, quiet=(), **ranks):
    """Gathers guards on the ranks of some names, and returns the code with only those names."""
    asserts = Asserts()
    written = {
        key: asserts.write([Need.RANK.of(n, 2) for n in each]) for key, each in ranks.items()
    }
    text = Text(None, code.format(**written))
    edited = with_edits(text, gathered(asserts, text, "", Passable(quiet, ()), "  ", may_fold=True))
    return re.sub(r'.ndim ==| 2, ".*', "", edited)


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("{p}\nc = a\n{q}\nd = b", "assert a b\nc = a\nd = b"),
        ("{p}\nb = a\n{q}\nd = b", "assert a\nb = a\nassert b\nd = b"),
        ("{q}\nc = a\n{p}\nd = b", "assert a b\nc = a\nd = b"),
        ("for b in c:\n  {q}\n  d = b", "assert a\nfor b in c:\n  assert b\n  d = b"),
        ("f()\ne = 1\n{q}\nd = b", "f()\ne = 1\nassert a b\nd = b"),
        ("{p}\na.shape = n\n{q}\nd = b", "assert a\na.shape = n\nassert a b\nd = b"),
        ("if c:\n  {q}\n  d = b\n{p}\nd = a", "if c:\n  assert a b\n  d = b\nassert a\nd = a"),
    ],
)
def test_a_condition_stands_once_and_as_high_as_it_holds(code, wanted):
    assert placed(code, {"e = 1"}, p="a", q="ab") == wanted


@pytest.mark.parametrize("may_fold", [False, True])
def test_a_guard_on_many_arrays_fits_the_line(may_fold):
    names = [f"temperature_{number}" for number in range(9)]
    conditions = [Need.RANK.of(name, 2) for name in names]
    code = (asserts := Asserts()).write(conditions, may_fold=may_fold)
    assert max(map(len, code.split("\n"))) <= WIDTH
    assert asserts.conditions_in(*ast.parse(code).body) == conditions


@pytest.mark.parametrize(
    ("kind", "conditions", "wanted"),
    [
        (
            "tile",
            [Need.RANK.of("a", 2), Need.SAME_SHAPE.of("b", "a"), Need.SCALAR.of("k", xp="np")],
            "the loop needs 2-D arrays of one shape, and scalars",
        ),
        ("reuse", [Need.DTYPE_KIND.of("a", "f")], "the in-place steps need float arrays"),
        ("swap", [Need.VALUE.of('p["k"]', repr("\\"))], "the steps below need p['k'] == '\\\\'"),
    ],
)
def test_a_guard_says_on_one_line_what_it_needs(kind, conditions, wanted):
    (asserts := Asserts()).note(conditions, kind)
    (guard,) = ast.parse(asserts.write(conditions)).body
    assert (guard.msg.value, guard.end_lineno) == (wanted, 1)
