"""Where each variable's value came from, as far as the text of the cells that have run tells."""

import ast
import hashlib
from typing import NamedTuple

from ....core.operands import parse
from ...code.liveness import bound
from ...code.places import is_magic
from ...code.text import FUNCTIONS
from .effects import EffectReader, StatementEffects, Varies, simple_parts

SHOWN = "="  # a displayed value counts as a variable, named by this and its expression
PRINTED = "=="  # so does a cell's printed text, named by this and the first statement that prints


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def statements(text: str) -> list[ast.stmt]:
    """Returns a cell's statements, without its magics."""
    return [s for s in parse(text).body if not (isinstance(s, ast.Expr) and is_magic(s.value))]


def writers(text: str) -> set[str]:
    """Returns every `Origin.writer` that a run of this cell can give."""
    return {digest(ast.dump(node)) for node, _ in simple_parts(statements(text))}


def definitions(text: str) -> dict[str, str]:
    """Returns a digest of the code that a cell gives each name, with methods as `Class.method`."""
    found: dict[str, str] = {}
    for node, _ in simple_parts(statements(text)):
        names = [ast.unparse(target) for target in getattr(node, "targets", ())]
        if isinstance(node, ast.ClassDef):
            methods = (method for method in node.body if isinstance(method, FUNCTIONS))
            found |= {f"{node.name}.{method.name}": digest(ast.dump(method)) for method in methods}
        if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.ImportFrom)):
            names = sorted(bound(node))
        if not isinstance(node, ast.Delete):
            found |= dict.fromkeys(names, digest(ast.dump(node)))
    return found


class Origin(NamedTuple):
    """Where the value of one variable came from."""

    history: str  # a digest of all the statements that led to it; the same one means the same value
    writer: str = ""  # a digest of the last of them, unless that left no sure value
    varies: Varies = Varies.NOT
    edits: frozenset[int] = frozenset()  # the edited cells that it has come through
    run: int = 0  # the execution count of its writer
    is_opaque: bool = False  # an unknown library has had a part in it, other than through `inputs`
    # What edited code has read from unedited code on the way to it, and whether each was opaque.
    inputs: frozenset[tuple[str, bool]] = frozenset()


class Lineage:
    """Tracks the origin of each variable. `kernel` names this process, for its unseeded draws."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._reader = kernel, EffectReader()
        self._sharing: dict[str, set[str]] = {}
        self.origins: dict[str, Origin] = {}

    def run(self, text: str, count: int, edits: frozenset[int], *, has_failed: bool) -> None:
        """Follows one run of a cell. If it failed, nobody knows which statements have run."""
        body, printed = statements(text), ""
        for top in body:
            is_shown = top is body[-1] and isinstance(top, ast.Expr)
            # In a loop, a value also flows to the lines above it.
            turns = 2 if isinstance(top, ast.For | ast.While) else 1
            for node, deciding in list(simple_parts([top])) * turns:
                effects = self._reader.read(node, is_shown=is_shown)
                effects.reads |= deciding
                if is_shown and not isinstance(getattr(node, "value", None), ast.Name):
                    effects.binds.add(SHOWN + ast.unparse(node))
                origin = self._origin(effects, digest(ast.dump(node)), count, edits)
                if has_failed:
                    origin = origin._replace(history=digest(self._kernel, count), writer="")
                self._write(effects, origin)
                if effects.prints:
                    if not printed:
                        self.origins.pop(printed := PRINTED + ast.unparse(node), None)
                    varies = max(origin.varies, *effects.prints)
                    self._write(StatementEffects(changes={printed}), origin._replace(varies=varies))

    def _origin(
        self, effects: StatementEffects, writer: str, count: int, edits: frozenset[int]
    ) -> Origin:
        for name in effects.reads - self.origins.keys():
            if name.endswith(".random"):
                self.origins[name] = Origin(self._kernel, varies=Varies.UNSEEDED)
        read = {n: self.origins[n] for n in sorted(effects.reads) if n in self.origins}
        varies = max([effects.varies, *(origin.varies for origin in read.values())])
        if varies and effects.is_seeding:
            varies = Varies.UNSEEDED
        through = edits.union(*(origin.edits for origin in read.values()))
        given = {name: o.is_opaque for name, o in read.items() if through and not o.edits}
        inputs = frozenset(given.items()).union(*(origin.inputs for origin in read.values()))
        is_opaque = effects.is_opaque or any(read[n].is_opaque for n in read.keys() - given.keys())
        chance = (self._kernel, count) if effects.varies else ()
        history = digest(writer, chance, *(origin.history for origin in read.values()))
        writer = "" if effects.is_unset else writer
        return Origin(history, writer, varies, through, count, is_opaque, inputs)

    def _write(self, effects: StatementEffects, origin: Origin) -> None:
        sharing = self._sharing
        for name in effects.changes.union(*(sharing.get(n, ()) for n in effects.changes)):
            own = self.origins.get(name, origin)
            self.origins[name] = origin._replace(
                history=digest(origin.history, own.history),
                varies=max(origin.varies, own.varies),
                edits=origin.edits | own.edits,
                is_opaque=origin.is_opaque or own.is_opaque,
                inputs=origin.inputs | own.inputs,
            )
        shared = effects.views.union(*(sharing.get(name, ()) for name in effects.views))
        for name in effects.binds | effects.deletes:
            self.origins.pop(name, None)
            for other in sharing.pop(name, ()):
                sharing.get(other, set()).discard(name)
        for name in effects.binds - effects.deletes:
            self.origins[name] = origin
            sharing[name] = shared - effects.binds
            for other in sharing[name]:
                sharing.setdefault(other, set()).add(name)
