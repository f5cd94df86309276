"""How every public object displays."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..core.recorder import own_work
from ..views.parts import Page

if TYPE_CHECKING:
    import pandas as pd


class Shown:
    """Displays as its page, in HTML and in plain text."""

    def _page(self) -> Page:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        with own_work():
            return self._page().html()

    def __repr__(self) -> str:
        with own_work():
            return self._page().text()


def page_of(thing: Shown) -> Page:
    """Returns an object's page. It is not a method, so that the public classes do not show it."""
    return thing._page()


def frame_of(rows: Iterable[Sequence[Any]], columns: str) -> "pd.DataFrame":
    """Returns a DataFrame whose byte and count columns are integers even when it is empty.

    A column with an unavailable figure has NaN there, and so holds floats.
    """
    with own_work():
        import pandas as pd

        frame = pd.DataFrame(list(rows), columns=columns.split())
        numbers = [name for name in frame.columns if name.endswith(("bytes", "count"))]
        return frame.astype({n: "float64" if frame[n].hasnans else "int64" for n in numbers})
