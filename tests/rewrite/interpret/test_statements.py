"""Statements keep buffers alive for just as long as Python does."""

import pytest
from support.graphs import assert_like_numpy, graph_of, ops, units

from memexplorer.rewrite.graph import NEVER, SHOWN, Access, Unknown


@pytest.mark.parametrize(
    "code",
    [
        "a = x + 1\nz = a * 2",
        "a = x + 1\nz = a * 2\ndel a",
        "z = x + 1\nz = z * 2\nz = z * 2",
        "a = b = x + 1\ndel a\nz = y + 1",
        "a = x + 1\nz = a[:3]\ndel a",
        "a, z = x + 1, y + 1\na, z = z, a\ndel a",
        "a, z = np.stack([x, y])\ndel a",
        "z: object = x + 1\nz += y\nz[::2] = 0\nz[k] = 1",
        "z = x + 1\nz[1:] *= 2",
        "d = {'a': x + 1}\nd['a'] = y + 1\nz = d['a']",
        "items = [x + 1]\nitems.append(y + 1)\nz = x + y\ndel items",
        "import numpy as other\nfrom numpy import sin\nz = other.exp(sin(x))",
        "from numpy import *\nz = cos(x)",
    ],
)
def test_lives(code):
    assert_like_numpy(code)


def test_the_variables_that_held_a_buffer_are_listed():
    graph = graph_of("a = x + 1\nb = a\ndel a\nz = b + 1")
    holds = {hold.name: hold for hold in graph.results["b"].buffer.holds}
    assert holds["a"].end < graph.visits[3].start and holds["b"].end == NEVER


def test_a_displayed_value_is_kept():
    assert units(graph_of("x + 1\ny + 1")) == (1, 1)
    assert SHOWN in graph_of("x + 1").results
    assert SHOWN not in graph_of("x.fill(0)").results


def test_a_write_names_its_target():
    graph = graph_of("z = x + 1\nz[:5] = 0\nz += 1")
    written = [node.writes.buffer for node in graph.nodes if node.writes]
    assert written == [graph.results["z"].buffer] * 2


def test_only_an_assertion_that_may_fail_is_a_doubt():
    graph = graph_of("assert m.ndim == 2\nassert m.shape[0] == 5")
    assert graph.doubts == {"m.shape[0] == 5"} and not graph.nodes


def test_an_array_given_to_an_unknown_object_stays():
    graph = graph_of("import lab\na = x + 1\nlab.kept = a\ndel a")
    (buffer,) = (buffer for buffer in graph.buffers if buffer.born >= 0 and buffer.size)
    assert buffer.last == NEVER and Access.KEEPS in buffer.access


def test_a_statement_that_we_do_not_follow_assigns_unknown_values():
    graph = graph_of("z = 1\nmatch n:\n    case {1: _}:\n        z = x + 1")
    assert ops(graph) == ["opaque"] and type(graph.results["z"]) is Unknown


def test_when_the_work_runs_out_the_rest_is_opaque():
    graph = graph_of("a = x + 1\nb = a + 1\nz = b + 1", most_work=4)
    assert not graph.is_whole and ops(graph) == ["add", "add", "opaque"]


@pytest.mark.parametrize("count", [3, 300])  # with many variables, snapshots share a copy
def test_each_visit_has_the_variables_of_its_moment(count):
    lines = [f"v{i} = {i}" for i in range(count)]
    *_, change, delete = graph_of("\n".join([*lines, "v0 = -1", "del v1"])).visits
    assert (change.before["v0"].value, change.after["v0"].value) == (0, -1)
    assert set(delete.before) - set(delete.after) == {"v1"}
