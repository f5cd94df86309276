"""What new code may need of its inputs, and how each need is spelt."""

import ast
import enum
from typing import NamedTuple

from ...core.operands import parse

OVERLAP = "may_overlap"  # the name of our helper that tests two of CuPy's arrays


class Topic(enum.Enum):
    """What a condition is about."""

    TYPES = enum.auto()
    DTYPES = enum.auto()
    SHAPES = enum.auto()  # ranks, and lengths that the old code needs to agree too
    LENGTHS = enum.auto()  # any other demand on a length
    LAYOUTS = enum.auto()
    VALUES = enum.auto()


class Need(enum.Enum):
    """A kind of condition. In its spelling, `s` is the subject and `a` is the argument."""

    TYPE = "type({s})", "is", "{a}", Topic.TYPES
    CLASS_NAME = "type({s}).__name__", "==", '"{a}"', Topic.TYPES

    DTYPE = "{s}.dtype", "==", '"{a}"', Topic.DTYPES
    SAME_DTYPE = "{s}.dtype", "==", "{a}.dtype", Topic.DTYPES
    DTYPE_KIND = "{s}.dtype.kind", "==", '"{a}"', Topic.DTYPES
    NOT_WIDENED = "{xp}.result_type({s}, {a})", "==", "{s}.dtype", Topic.DTYPES
    NUMBER_DTYPE = "{xp}.result_type({s})", "==", '"{a}"', Topic.DTYPES
    FLOAT = "{xp}.result_type({s}).kind", "==", '"f"', Topic.DTYPES
    NAMES_DTYPE = "{xp}.dtype({s})", "==", '"{a}"', Topic.DTYPES
    NAMES_NUMBERS = "{xp}.dtype({s}).kind", "in", '"biufc"', Topic.DTYPES

    RANK = "{s}.ndim", "==", "{a}", Topic.SHAPES
    SCALAR = "{xp}.ndim({s})", "==", "0", Topic.SHAPES
    SAME_SHAPE = "{s}.shape", "==", "{a}.shape", Topic.SHAPES
    SAME_LENGTH = "{s}", "==", "{a}", Topic.SHAPES

    SHAPE = "{s}.shape", "==", "{a}", Topic.LENGTHS
    LENGTH = "{s}", "==", "{a}", Topic.LENGTHS
    MORE_THAN = "{s}", ">", "{a}", Topic.LENGTHS
    AT_LEAST = "{s}", ">=", "{a}", Topic.LENGTHS
    AT_MOST = "{s}", "<=", "{a}", Topic.LENGTHS
    WITHIN = "0 <= {s}", "<=", "{a}", Topic.LENGTHS
    NO_UNIT_AXIS = "1", "not in", "{s}.shape", Topic.LENGTHS

    C_ORDER = "{s}.strides[{a[0]}]", ">=", "{s}.strides[{a[1]}]", Topic.LAYOUTS
    APART = "", "not", "{xp}.may_share_memory({a}, {s})", Topic.LAYOUTS
    APART_ON_GPU = "", "not", OVERLAP + "({a}, {s})", Topic.LAYOUTS

    VALUE = "{s}", "==", "{a}", Topic.VALUES
    NONE = "{s}", "is", "None", Topic.VALUES
    POSITIVE = "{s}", ">", "0", Topic.VALUES
    FINITE = "abs({s})", "<", "{xp}.inf", Topic.VALUES
    NOT_TINY = "abs({s})", ">=", "1e-6", Topic.VALUES
    NOT_HUGE = "abs({s})", "<=", "1e6", Topic.VALUES

    def __init__(self, left: str, sign: str, right: str, topic: Topic) -> None:
        self.left, self.sign, self.right, self.topic = left, sign, right, topic

    def of(self, subject: str, argument: object = "", *, xp: str = "") -> "Condition":
        return Condition(subject, self, argument, xp)

    @property
    def is_equation(self) -> bool:
        """Whether it states what a pass saw. An inequality is a demand, which inputs may fail."""
        return self.sign in ("==", "is")


class Condition(NamedTuple):
    """One thing that must hold for new code to be right."""

    subject: str  # the code of what it is about
    need: Need
    argument: object
    xp: str  # the library's name there, if the spelling needs it

    @property
    def sides(self) -> tuple[str, str]:
        """The code on each side of its sign."""
        fields = {"s": self.subject, "a": self.argument, "xp": self.xp}
        return self.need.left.format(**fields), self.need.right.format(**fields)

    @property
    def code(self) -> str:
        return f" {self.need.sign} ".join(self.sides).lstrip()

    @property
    def tree(self) -> ast.Module:
        return parse(self.code)
