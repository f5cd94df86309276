"""What a pass proposes, and the text that it gives."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from ...core.operands import Source
from ..code.assertion import Asserts
from ..code.conditions import Condition, Need
from ..code.emit import BlockedError, code_of, definition, indented, with_one_deletion
from ..code.indents import OURS, reindented
from ..code.placing import Passable, clutter, gathered, with_edits
from ..code.text import Lines, Text, text_of, walk
from ..graph import Node, Visit
from ..model.prices import Prices

_FALLBACK = "# Arrays of the usual kind take less memory this way."


@dataclass(eq=False)
class Change:
    """What a pass proposes: `code`, which has no indent, in place of the statements of `visits`."""

    kind: str
    message: str
    visits: list[Visit]
    code: str
    guards: list[Condition] = field(default_factory=list)  # what must hold for it to be right
    helper: str = ""  # a definition for the top level
    first_user: ast.stmt | None = None  # a statement above its own that will call the helper too
    # With this on their function, its statements stay. `code` and `helper` are then for trials.
    decorator: str = ""
    heading: str = ""  # the ends of the cells that its statements leave, above its guard and code
    extra: list[Lines] = field(default_factory=list)  # edits elsewhere in the same text
    others: dict[Source, str] = field(default_factory=dict)  # new texts of other cells
    afterwards: tuple[str, str] | None = None  # what they compute from its result, before and after
    removes: set[str] = field(default_factory=set)  # top-level names that it leaves undefined
    prices: Prices = ()  # with any, it is a choice
    overwrites: str = ""  # the input that it writes into, as its price says
    moves: set[str] = field(default_factory=set)  # variables whose arrays it keeps on the host
    callees: frozenset[str] = frozenset()  # the user's functions that it is right only for
    prepares: bool = False  # it saves nothing itself, but opens the way for another change
    computes: bool = True  # or it only moves and deletes, and needs no trial
    reorders: bool = False  # it adds or multiplies in another order
    rounds: list[Node] = field(default_factory=list)  # the steps whose rounding it changes,
    may_round: list[Node] = field(default_factory=list)  # and those for which only a trial tells
    must_be_exact: str = ""  # the code that would magnify a difference in those
    needs_real_values: bool = False  # only the user's own values can show that no sum cancels
    needs_lengths: bool = False  # it raises, with no guard, unless they agree as they did
    needs_finite: bool = False  # it is the same only for operands without infinity or NaN
    is_magnified: bool = False  # a trial has shown that its rounding matters
    falls_back: bool = False  # where its guards do not hold, the old code runs
    may_fold: bool = False  # its guards may use `all` and `any`
    asserts: Asserts = field(default_factory=Asserts)  # the guards that its own may join
    passable: Passable = field(default_factory=Passable)  # what its guards may go above
    clutter: int = 0  # how many lines it costs besides its own, for being hard to read
    step: str = OURS  # what the user indents a block with
    tile: tuple[int, int] | None = None  # the length of a tile, and of the axis
    retiled: Callable[[int], str] | None = None  # gives its code for another length of tile

    @property
    def text(self) -> Text:
        return self.visits[0].text

    @property
    def statements(self) -> list[ast.stmt]:
        return [visit.statement for visit in self.visits]

    @property
    def old_code(self) -> str:
        return code_of(self.text, self.statements)

    @property
    def written(self) -> str:
        """The code that it puts into the text, apart from its guard."""
        return self.decorator or f"{self.helper}\n{self.code}"

    @property
    def key(self) -> tuple[str, str, str]:
        """Identifies the change, wherever other changes have moved its statements."""
        return self.kind, self.old_code, self.code

    def need_whole_lines(self) -> None:
        """Raises unless its statements can be replaced line by line."""
        if not all(map(self.text.owns_its_lines, self.statements)) and self.kind != "layout":
            raise BlockedError
        if any(_has_long_string(statement) for statement in self.statements):
            raise BlockedError("a string there spans several lines, so it cannot be moved")

    def applied(self) -> str:
        """Returns the whole text of the cell or file, with the change and its guards made."""
        text, statements = self.text, self.statements
        self.need_whole_lines()
        first, end = statements[0].lineno, (statements[-1].end_lineno or 0) + 1
        code, indent = self.code, text.indent(statements[0])
        self.asserts.note(self.guards, self.kind)
        if self.decorator:
            return self._decorated()
        if self.falls_back:
            head = self.asserts.conditional(self.guards, indent)
            code = "\n".join([_FALLBACK, head, indented(code), "else:", indented(self.old_code)])
        code, helper = (reindented(each, self.step, text) for each in (code, self.helper))
        own = Lines(first, end, indented(code, indent))
        edits = [own, *self.extra] if self.extra else [with_one_deletion(text, own)]
        may_fold = self.may_fold and "each" not in self.visits[0].frame.locals
        if self.guards and not self.falls_back:
            guard = self.asserts.write(self.guards, indent, self.step, may_fold=may_fold)
            line = first if self.heading else text.first_line(statements[0])
            edits.append(Lines(line, line, guard))
        edits += [Lines(first, first, self.heading.removesuffix("\n"))] if self.heading else []
        edits += [definition(text, self.first_user or statements[0], helper)] if helper else []
        edited = with_edits(text, edits)
        if not (self.guards or self.tile):
            return edited
        new, function = text_of(text.source, edited), getattr(text.scope(statements[0]), "name", "")
        moves = gathered(self.asserts, new, function, self.passable, self.step, may_fold=may_fold)
        return with_edits(new, moves)

    def clutter_in(self, edited: str) -> int:
        """Returns its `clutter`, with what it adds to that of the guards in its function."""
        if not (self.guards or self.tile):
            return self.clutter
        function = getattr(self.text.scope(self.statements[0]), "name", "")
        texts = (self.text, text_of(self.text.source, edited))
        old, new = (clutter(self.asserts, text, function) for text in texts)
        return self.clutter + new - old

    def _decorated(self) -> str:
        """Returns the text with the decorator. A traced function can ask only for dtypes."""
        text, first = self.text, self.statements[0]
        if self.falls_back or any(g.need not in (Need.DTYPE, Need.DTYPE_KIND) for g in self.guards):
            raise BlockedError
        head: int = text.home[first][0].lineno
        edits = [Lines(head, head, self.decorator)]
        if self.guards:
            guard = self.asserts.write(self.guards, text.indent(first), self.step)
            edits.append(Lines(line := text.first_line(first), line, guard))
        return with_edits(text, edits)


def _has_long_string(statement: ast.stmt) -> bool:
    strings = (n for n in walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
    return any(n.lineno != n.end_lineno for n in strings)
