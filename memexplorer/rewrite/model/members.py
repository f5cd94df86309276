"""Each read and write of the attributes of the user's objects, and of the items of their dicts."""

import ast
import functools
from collections import Counter, defaultdict
from typing import Any, NamedTuple, TypeAlias

from ...core.operands import Library, Object, Variables
from ..code.text import Text, walk
from ..graph import (
    NEVER,
    Array,
    Buffer,
    Closure,
    Graph,
    Touch,
    Visit,
    function_of,
    parts,
    top_visits,
)
from ..interpret import detours
from ..interpret.keys import steady_key
from .unseen import key_of, unseen

Key: TypeAlias = str | int
ANY = ""  # the key of a use that may read every member
_DEEPEST, _MOST_PATHS = 3, 1000  # levels inside a variable, and the values followed at each
_ASKING = (Library("builtins.isinstance"), Library("builtins.type"))


class MemberUse(NamedTuple):
    """One read or write of a member."""

    key: Key
    visit: Visit
    time: int
    is_store: bool = False
    value: Any = None  # what was read or stored, if that is known
    tree: Any = None  # the attribute or the subscript, if the code names the member


@functools.lru_cache(32)
def _parents(text: Text) -> dict[ast.AST, ast.AST]:
    return {child: node for node in walk(text.tree) for child in ast.iter_child_nodes(node)}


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
            function = function_of(called := visit.values.get(callee))
            is_listed = function == "append" and type(getattr(called, "owner", None)) is list
            return type(function) in (Closure, Object) or function in _ASKING or is_listed
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Assign(targets):
            return not any(isinstance(target, ast.Tuple | ast.List) for target in targets)
    return isinstance(parent, ast.Return | ast.Tuple | ast.List | ast.ListComp)


def _use_of(graph: Graph, touch: Touch, *, is_repeated: bool = False) -> MemberUse | None:
    """Of an expression that `is_repeated`, as in a comprehension, we know only the last key."""
    owner, tree, visit, time = touch
    if tree is None:
        call = graph.nodes[time].tree if time < len(graph.nodes) else None
        return MemberUse(_asked_for(call, visit) or ANY, visit, time)
    parent: Any = _parents(visit.text).get(tree)
    key: Key | None = key_of(parent, tree)
    if key is None and isinstance(parent, ast.Subscript) and not is_repeated:
        key = steady_key(visit.values.get(parent.slice))
    if key is None or isinstance(parent, ast.Attribute) != (type(owner) is Object):
        is_harmless = _only_passes_it_on(parent, visit)
        return None if is_harmless else MemberUse(_asked_for(parent, visit) or ANY, visit, time)
    if not isinstance(parent.ctx, ast.Store) or isinstance(visit.statement, ast.AugAssign):
        return MemberUse(key, visit, time, False, visit.values.get(parent), parent)
    is_store = isinstance(visit.statement, ast.Assign | ast.AnnAssign) and key != ANY
    return MemberUse(key, visit, time, is_store, _assigned_to(parent, visit), parent)


def _assigned_to(target: ast.expr, visit: Visit) -> Any:
    statement: Any = visit.statement
    value: Any = visit.values.get(getattr(statement, "value", None))
    for each in getattr(statement, "targets", [getattr(statement, "target", None)]):
        if each is target:
            return value
        items = getattr(each, "elts", ())
        if target in items and type(value) in (tuple, list) and len(value) == len(items):
            return value[items.index(target)]
    return None


def _is_special(owner: Any, key: Key) -> bool:
    """Whether a key is like `__dict__` or a private name, and no method of the user's."""
    inherited = owner.kind.attributes if type(owner) is Object and owner.kind else {}
    return "__" in str(key) and type(inherited.get(str(key))) is not Closure


class Members:
    """The uses of members in a whole notebook's graph, and those that the graph may lack."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.owners = graph, dict[int, Any]()
        # The keys that code outside the graph may read, and the owners that it may pass on whole.
        self._unseen: dict[frozenset[Visit], tuple[set[str], set[int]] | None] = {}
        self._uses: dict[int, list[MemberUse]] = defaultdict(list)
        self._blurred = detours.mistakable(graph)  # owners that may be used in ways we do not see
        counts = Counter((touch.tree, touch.visit) for touch in graph.touches)
        self._evaluated = {touch.tree for touch in graph.touches}
        for touch in graph.touches:
            self.owners[id(touch.owner)] = touch.owner
            use = _use_of(graph, touch, is_repeated=counts[touch.tree, touch.visit] > 1)
            if use and (use.time == NEVER or _is_special(touch.owner, use.key)):
                self._blurred.add(id(touch.owner))
            elif use:
                self._uses[id(touch.owner)].append(use)

    def keys(self, owner: Any) -> list[Key]:
        return [key for key in dict.fromkeys(u.key for u in self._uses[id(owner)]) if key != ANY]

    def uses(self, owner: Any, key: Key) -> list[MemberUse]:
        """Returns, in order, all that may read or write a member."""
        return [use for use in self._uses[id(owner)] if use.key in (key, ANY)]

    def last_use(self, owner: Any) -> int:
        """Returns the last time at which any member of an owner is used."""
        return max((use.time for use in self._uses[id(owner)]), default=0)

    def is_plain(self, owner: Any, key: Key) -> bool:
        """Whether a member is only stored, in an owner that the graph never loses sight of."""
        if id(owner) in self._blurred:
            return False
        uses = self.uses(owner, key)
        if type(owner) is dict:  # whoever goes through it would notice
            return all(use.key == key for use in uses)
        if type(owner) is not Object or owner.kind is None or owner.has_escaped:
            return False
        inherited = owner.kind.attributes
        intercepts = any(name.endswith(("attr__", "attribute__", "del__")) for name in inherited)
        return key not in inherited and not intercepts and any(use.is_store for use in uses)

    def is_all_seen(self, owner: Any, key: Key, during: frozenset[Visit] = frozenset()) -> bool:
        """Whether the graph has every use of a plain member, ever or `during` some visits."""
        if during not in self._unseen:
            found = unseen(self._graph, during)
            self._unseen[during] = found and (found.keys, self._called(found.wholes))
        hidden = self._unseen[during]
        is_hidden = hidden is None or str(key) in hidden[0] or id(owner) in hidden[1]
        return not is_hidden and self.is_plain(owner, key)

    def has_an_idle_reader(self, owner: Any, key: Key) -> bool:
        """Whether a method that the notebook has not run reads an attribute."""
        kinds = (owner.kind, *owner.kind.bases) if type(owner) is Object and owner.kind else ()
        methods = (x for x in parts([kind.attributes for kind in kinds]) if type(x) is Closure)
        trees = (tree for method in methods for tree in walk(method.tree))
        own = (tree for tree in trees if isinstance(tree, ast.Attribute) and tree.attr == key)
        return any(isinstance(t.ctx, ast.Load) and t.value not in self._evaluated for t in own)

    def lasts(self, owner: Any) -> bool:
        """Whether a variable still leads to an object at the end."""
        return id(owner) in self._lasting

    @functools.cached_property
    def _lasting(self) -> set[int]:
        frames = {visit.frame for visit in self._graph.visits}
        values = [top_visits(self._graph)[0].frame.locals, *(frame.globals for frame in frames)]
        scopes = [x.outer for x in parts(values) if type(x) is Closure]
        return set(map(id, parts([values, scopes])))

    def _called(self, names: set[str]) -> set[int]:
        """Returns the ids of all that ever has one of these names, or is inside such a value."""
        graph = self._graph
        tables = [visit.before for visit in graph.visits]
        tables += {visit.frame: visit.frame.globals for visit in graph.visits}.values()
        tables += (getattr(owner, "attributes", owner) for owner in self.owners.values())
        return set(map(id, parts([table.get(name) for table in tables for name in names])))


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


class BufferNames:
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
