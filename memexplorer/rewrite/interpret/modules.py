"""Follows imports. One of the user's own modules is run, as it would be in a fresh kernel."""

import ast
import functools
import sys
from contextlib import suppress
from typing import Any

from ...core.operands import Library, Object, Variables
from ...sources.modules import Module
from ...sources.variables import PACKAGES
from ..code.liveness import bound, declared, mentions
from ..code.names import exported, is_patched
from ..code.text import text_of, walk
from ..graph import OLDER, Closure, NotUnderstoodError, Plain, Unknown, Visit, concrete
from . import python
from .evidence import origin
from .frames import RunningFrame
from .machine import buffers_in
from .matching import Matching


def full_name(statement: ast.ImportFrom, variables: Variables) -> str:
    """Returns the name of the module that is imported from. It stays relative outside a package."""
    package, tail = variables.get("__package__"), statement.module or ""
    if not statement.level or type(package) is not Plain or not package.value:
        return "." * statement.level + tail
    return f"{package.value.rsplit('.', statement.level - 1)[0]}.{tail}".rstrip(".")


def _may_assign_anything(node: ast.AST) -> bool:
    """Whether a node may give a module's variables values that its statements do not show."""
    match node:
        case ast.Name("globals" | "exec") | ast.Call(ast.Name("vars"), []):
            return True
        case ast.Subscript(ast.Attribute(attr="modules"), ast.Name("__name__")):
            return True
    return False


class Imports(Matching):
    """Runs `import`. A module of the user's is an object, whose attributes are its variables."""

    def block(self, statements: list[ast.stmt], parent: Visit | None) -> None:
        raise NotImplementedError

    @functools.cached_property
    def modules(self) -> dict[tuple[str, bool], Object]:
        """The modules so far, by name and by whether only a branch that did not run has them."""
        return {}

    @functools.cached_property
    def _starred(self) -> dict[int, list[str]]:
        """The libraries that each scope has imported all of, by the id of its variables."""
        return {}

    def _run_import(self, statement: ast.Import) -> None:
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            path = alias.name if alias.asname else name
            self._module(alias.name)
            self._store(name, self._module(path) or self._foreign(path, name))

    def _run_importfrom(self, statement: ast.ImportFrom) -> None:
        home = full_name(statement, self.frame.globals)
        module = self._module(home)
        for alias in statement.names:
            name, path = alias.asname or alias.name, f"{home}.{alias.name}"
            if name == "*":
                self._import_all(home)
            elif module and alias.name in module.attributes:
                self._store(name, module.attributes[alias.name])
            else:
                self._store(name, self._module(path) or self._foreign(path, name))

    def _foreign(self, path: str, name: str) -> Any:
        """Returns what `name` gets from an import that we do not follow."""
        if path.partition(".")[0] in PACKAGES:
            base, _, last = path.rpartition(".")
            return python.library_attribute(self, Library(base), last) if base else Library(path)
        statement = self.visit.statement
        old, key = self.frame.locals.get(name), (origin(self.frame, statement), name)
        # A handler's import of what is not there did not run, or the program would have failed.
        is_spare = self.is_aside and isinstance(self.visit.text.home[statement][0], ast.Try)
        is_spare &= type(old) is Closure and path.partition(".")[0] not in sys.modules
        return old if type(old) is Object or is_spare else self.unknown(key, path=path)

    def _import_all(self, home: str) -> None:
        """Follows `import *`. A module that is not loaded yet may replace any name."""
        if (module := self._module(home)) and (own := self._public(home, module)) is not None:
            if "__all__" not in module.attributes:
                for library in self._starred.get(id(module.attributes), ()):
                    self._import_all(library)
            for name, value in own.items():
                self._store(name, value)
            return
        self._starred.setdefault(id(self.frame.locals), []).append(home)
        names, text = exported(home), mentions(self.frame.text.tree)
        for name in sorted(text if names is None else text & names):
            if home.partition(".")[0] in PACKAGES and names is not None:
                self._store(name, python.library_attribute(self, Library(home), name))
            else:
                key = (origin(self.frame, self.visit.statement), name)
                self._store(name, self.unknown(key, path=f"{home}.{name}"))

    def _public(self, home: str, module: Object) -> Variables | None:
        """Returns what `import *` takes from one of the user's modules, if that is known."""
        variables = module.attributes
        if (listed := variables.get("__all__")) is None:
            return {name: x for name, x in variables.items() if not name.startswith("_")}
        with suppress(NotUnderstoodError):
            if id(listed) not in self.untracked:
                for name in (names := concrete(listed)):
                    if name not in variables:
                        self._module(f"{home}.{name}")
                return {name: variables.get(name, Unknown()) for name in names}
        return None

    def _module(self, name: str) -> Object | None:
        """Returns one of the user's modules, after running it and its packages if they are new."""
        if (own := self.evidence.modules) is None:
            return self._loaded(name)
        if not (name.partition(".")[0] and (found := own.get(name))):
            return None
        parent, _, last = name.rpartition(".")
        package = self._module(parent) if parent else None
        if known := self.modules.get((name, False)) or self.modules.get((name, self.is_aside)):
            return known
        home = name if found.folders else parent
        variables = {"__name__": Plain(name), "__package__": Plain(home)}
        variables["__file__"] = Plain(found.source.file, is_known=False)
        module = self.modules[name, self.is_aside] = Object(variables, has_escaped=True)
        self._run_module(found, variables)
        if package and not self.is_aside:
            package.attributes[last] = module
        return module

    def _loaded(self, name: str) -> Object | None:
        """Returns a module as it is now, unless the code may have changed it on its way."""
        text = self.frame.text
        if (found := self.evidence.loaded(name, text.source.text)) is None:
            return None
        if any(is_patched([text.tree], attribute) for attribute in found.attributes):
            return None
        module: Object = self.converter.convert(found)
        return module

    def _run_module(self, module: Module, variables: Variables) -> None:
        text = text_of(module.source, self.edits.get(module.source))
        outer = self.frame, self.visit, self.weight
        self.node("change", self.visit.statement).reaches = OLDER
        self.frame = RunningFrame(text, text.tree, variables, variables, [], self.now)
        self.weight = 1
        # What the source leaves open, such as the choice of a library, the loaded module shows.
        last = {name: statement for statement in text.tree.body for name in bound(statement)}
        settings = {n: x for n, x in module.settings.items() if n not in declared(text.tree)}
        try:
            self.block(text.tree.body, self.visit)
        finally:
            self.frame, self.visit, self.weight = outer
        for name in sorted(last.keys() & settings.keys() & variables.keys()):
            if type(value := variables[name]) is Unknown and type(settings[name]) is Library:
                variables[name] = settings[name]
            elif type(value) is Unknown and value.origin:
                self.evidence.resolved.setdefault(value.origin, settings[name])
        if any(map(_may_assign_anything, walk(text.tree))):
            variables |= dict.fromkeys(variables, Unknown())
        for buffer in buffers_in(variables):  # any program may import them
            buffer.escapes = min(buffer.escapes, self.now)
