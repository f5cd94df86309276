"""Each read and write of the attributes of the user's objects, and of the items of their dicts."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.operands import Library, Object, Variables
from ..code.text import FUNCTIONS, Text, last_name, walk
from ..graph import Array, Buffer, Closure, Graph, Touch, Visit, function_of, parts, top_visits

ANY = "*"  # the key of a use that may read every member
_DEEPEST, _MOST_PATHS = 3, 1000  # levels inside a variable, and the values followed at each
_ASKING = (Library("builtins.isinstance"), Library("builtins.type"))


class MemberUse(NamedTuple):
    """One read or write of a member."""

    key: str
    visit: Visit
    time: int
    is_store: bool = False
    value: Any = None  # what was read or stored, if that is known


@functools.lru_cache(32)
def _parents(text: Text) -> dict[ast.AST, ast.AST]:
    return {child: node for node in walk(text.tree) for child in ast.iter_child_nodes(node)}


def _key_of(tree: ast.AST | None, owner: ast.AST) -> str | None:
    """Returns the `k` of `owner.k` or `owner["k"]`."""
    match tree:
        case ast.Attribute(base, key) | ast.Subscript(base, ast.Constant(str(key))):
            return key if base is owner and key.isascii() and key != ANY else None
    return None


def _asked_for(tree: ast.AST | None, visit: Visit) -> str | None:
    """Returns the `k` of `hasattr(owner, "k")`."""
    match tree:
        case ast.Call(callee, [_, ast.Constant(str(key))]):
            return key if visit.values.get(callee) == Library("builtins.hasattr") else None
    return None


def _only_passes_it_on(parent: ast.AST | None, visit: Visit) -> bool:
    """Whether an expression's value goes nowhere but into code that the graph has."""
    match parent:
        case ast.keyword(str()):
            return _only_passes_it_on(_parents(visit.text)[parent], visit)
        case ast.Call(callee):
            function = function_of(visit.values.get(callee))
            return type(function) in (Closure, Object) or function in _ASKING
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Assign(targets):
            return not any(isinstance(target, ast.Tuple | ast.List) for target in targets)
    return isinstance(parent, ast.Return | ast.Tuple | ast.List | ast.ListComp)


def _use_of(graph: Graph, touch: Touch) -> MemberUse | None:
    owner, tree, visit, time = touch
    if tree is None:
        call = graph.nodes[time].tree if time < len(graph.nodes) else None
        return MemberUse(_asked_for(call, visit) or ANY, visit, time)
    parent: Any = _parents(visit.text).get(tree)
    key = _key_of(parent, tree)
    if key is None or isinstance(parent, ast.Attribute) != (type(owner) is Object):
        is_harmless = _only_passes_it_on(parent, visit)
        return None if is_harmless else MemberUse(_asked_for(parent, visit) or ANY, visit, time)
    if not isinstance(parent.ctx, ast.Store) or isinstance(visit.statement, ast.AugAssign):
        return MemberUse(key, visit, time, False, visit.values.get(parent))
    match visit.statement:
        case ast.Assign(targets, value) if parent in targets:
            return MemberUse(key, visit, time, True, visit.values.get(value))
    return MemberUse(key, visit, time, isinstance(visit.statement, ast.Assign))


class Members:
    """The uses of members in a whole notebook's graph, and those that the graph may lack."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.owners = graph, dict[int, Any]()
        self._uses: dict[int, list[MemberUse]] = defaultdict(list)
        self._spellings: dict[int, set[str]] = defaultdict(set)
        for touch in graph.touches:
            self.owners[id(touch.owner)] = touch.owner
            self._spellings[id(touch.owner)].add(last_name(touch.tree))
            if use := _use_of(graph, touch):
                self._uses[id(touch.owner)].append(use)

    def keys(self, owner: Any) -> list[str]:
        return sorted({use.key for use in self._uses[id(owner)]} - {ANY})

    def uses(self, owner: Any, key: str) -> list[MemberUse]:
        """Returns, in order, all that may read or write a member."""
        return [use for use in self._uses[id(owner)] if use.key in (key, ANY)]

    def is_all_seen(self, owner: Any, key: str) -> bool:
        """Whether the graph has every use of a member, and one that is deleted would be missed."""
        keys, bare = self._unseen
        if key in keys or not bare.isdisjoint(self._spellings[id(owner)]):
            return False
        uses = self.uses(owner, key)
        if type(owner) is dict:  # whoever goes through it would notice
            return all(use.key == key for use in uses)
        if type(owner) is not Object or owner.kind is None or owner.has_escaped:
            return False
        inherited = owner.kind.attributes
        intercepts = any(name.endswith(("attr__", "attribute__", "del__")) for name in inherited)
        return key not in inherited and not intercepts and any(use.is_store for use in uses)

    def lasts(self, owner: Any) -> bool:
        """Whether a variable still leads to an object at the end."""
        return id(owner) in self._lasting

    @functools.cached_property
    def _lasting(self) -> set[int]:
        frames = {visit.frame for visit in self._graph.visits}
        values = [top_visits(self._graph)[0].frame.locals, *(frame.globals for frame in frames)]
        scopes = [x.outer for x in parts(values) if type(x) is Closure]
        return set(map(id, parts([values, scopes])))

    @functools.cached_property
    def _unseen(self) -> tuple[set[str], set[str]]:
        """The members that code outside the graph may read, and the owners that it may hand on."""
        graph, keys, bare = self._graph, set[str](), set[str]()
        texts = {visit.text for visit in graph.visits}
        functions = [n for text in texts for n in walk(text.tree) if isinstance(n, FUNCTIONS)]
        evaluated = set[ast.AST]().union(*(visit.values for visit in graph.visits))
        scopes = {visit.frame.tree for visit in graph.visits}
        pending = [node for scope in scopes for node in _own(scope) if node not in evaluated]
        called = graph.loose - {"__call__"}
        while True:
            owners = {getattr(n, "value", n) for n in pending if _key_of(n, getattr(n, "value", n))}
            for node in (n for n in pending if not isinstance(getattr(n, "ctx", 0), ast.Store)):
                keys.add(_key_of(node, getattr(node, "value", node)) or _text_of(node))
                called.add(name := last_name(node))
                bare.add("" if node in owners else name)
            reached = [f for f in functions if f.name in called or _may_be_a_hook(f, called)]
            if not reached:
                return keys, bare - {""}
            functions = [function for function in functions if function not in reached]
            pending = [node for function in reached for node in walk(function)]


def _text_of(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is str else ""


def _may_be_a_hook(function: Any, called: set[str]) -> bool:
    """Whether unknown code has been given an object, and this may be one of its methods."""
    return "." in called and [arg.arg for arg in function.args.args[:1]] == ["self"]


def _own(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields a scope's syntax, without the functions and classes that it defines."""
    pending = list(getattr(scope, "body", ())) if not isinstance(scope, ast.Lambda) else []
    for node in pending:
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node
            pending += ast.iter_child_nodes(node)


def paths(variables: Variables) -> dict[str, Array]:
    """Returns the arrays inside variables, each under the code that gives it, such as `a.out`."""
    found: dict[str, Array] = {}
    level = [(name, x) for name, x in variables.items() if name.isidentifier()]
    for _ in range(_DEEPEST):
        level = [(path + step, x) for path, whole in level for step, x in _steps_into(whole)]
        found |= {path: x for path, x in level if type(x) is Array}
        del level[_MOST_PATHS:]
    return found


def _steps_into(value: Any) -> list[tuple[str, Any]]:
    if type(value) is Object and value.kind:
        return [(f".{name}", x) for name, x in value.attributes.items()]
    if type(value) in (list, tuple):
        return [(f"[{index}]", x) for index, x in enumerate(value[:_MOST_PATHS])]
    return [(f"[{key!r}]", x) for key, x in value.items()] if type(value) is dict else []


class Names:
    """Names the buffers of a graph as the user would: by a variable, or by an attribute."""

    def __init__(self, graph: Graph) -> None:
        self._members: dict[Buffer, str] = {}
        variables = graph.visits[0].frame.locals if graph.visits else {}
        owners = {id(x): name for name, x in variables.items() if type(x) is Object}
        for touch in (t for t in graph.touches if type(t.owner) is Object and t.owner.kind):
            if (use := _use_of(graph, touch)) and type(use.value) is Array:
                owner = owners.get(id(touch.owner), touch.owner.kind.name)
                self._members.setdefault(use.value.buffer, f"{owner}.{use.key}")

    def at(self, buffer: Buffer, time: int) -> str:
        """Returns the name that holds a buffer at a time, or "" for a temporary."""
        names = (hold.name for hold in buffer.holds if hold.start <= time <= hold.end)
        return self._members.get(buffer) or next(names, "")
