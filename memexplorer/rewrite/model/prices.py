"""What a choice costs the user. A step that has a price is taken only if the user accepts it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from ...diagnose.hidden import price_of


class Loss(enum.Enum):
    """A kind of price. Its value is what the user is told, with a `{}` for each detail."""

    TIME = "It takes longer."
    TIMED = "It puts a loop inside code that you are timing."
    ROUNDING = "It rounds differently, and a later step can magnify that."
    OTHER_NUMBERS = "The same seed then gives other numbers."
    OVERFLOW = "Arithmetic on `{}` overflows sooner."
    OVERWRITTEN = "Nothing else refers to the array `{}`, since it is overwritten."
    LAST_GOOD_VALUE = "An error or an interrupt there loses the last good `{}`."
    MODULE_STATE = "Other programs that import your module no longer find these arrays."
    SHARED_ITEMS = "Code that you write later no longer finds these items in their dict."
    UNREAD = "Nothing reads what it removes, but you can then no longer look at that."
    CLEARED = "It adds a line that assigns None."
    DATA = "It deletes `{}`, which was loaded or drawn."
    FREQUENCIES = "The spectrum is then longer, and at other frequencies."
    ON_THE_HOST = "Code that you write later finds NumPy's arrays in `{}`."
    NOT_SPREAD = "An infinity or a NaN in `{}` then no longer turns other elements into NaN."
    VECTORS = "The square factor is cut to {:,} vectors, which changes {}."

    # Single precision.
    DIGITS_OF_LARGE_ARRAYS = "Large arrays keep 7 digits instead of 16."
    DIGITS_OF = "{} keep 7 digits instead of 16."
    NARROWER_RESULTS = "The results are then {}, with fewer digits."

    # The cures of findings.
    STREAM_ORDER = "A block is then reused without waiting for work on other streams."
    MAPPED_FILE = "The file must not be changed or replaced while the array is in use."
    FEWER_THREADS = "It may take longer, and tasks that wait for each other may never end."
    EARLIER_RUNS = "What earlier runs put there is lost."
    EARLIER_ITEMS = "The earlier ones are lost, and code that reads them gives other results."
    HOST_COPIES = "Code that reads them then gets NumPy copies, which later changes do not reach."
    GRADIENTS = "No gradient can be taken through what is kept."
    EARLY_UPLOAD = (
        "An upload from `{}` then returns before it has ended. Code that writes into that array "
        "must first wait for the GPU, or the upload gets the new values."
    )

    # Making room after a failure.
    VARIABLE = "`{}` is then lost, since no cell is sure to give the same again."
    VARIABLE_UNTIL_RERUN = "{} must then run again before any cell can read `{}`."
    TOLD_ELSEWHERE = "{}"  # by `%gpumem free`, or by the warning that a rerun repeats a change

    def of(self, *details: object) -> "Price":
        return Price(self, details)


@dataclass(frozen=True)
class Price:
    """One loss, with the details that its sentence names."""

    loss: Loss
    details: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.loss.value.format(*self.details)


Prices = tuple[Price, ...]  # those of one step, in the order in which they are told
Accepted = frozenset[Price]
TIME, TIMED, ROUNDING = Loss.TIME.of(), Loss.TIMED.of(), Loss.ROUNDING.of()
UNREAD = Loss.UNREAD.of()


def in_words(prices: Iterable[Price]) -> str:
    return " ".join(map(str, prices))


def of_releasing(words: Iterable[str]) -> Prices:
    """Returns the price of `%gpumem free` with these words."""
    return (Loss.TOLD_ELSEWHERE.of(told),) if (told := price_of(words)) else ()
