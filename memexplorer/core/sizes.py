"""Sizes as people type and read them."""

import math
import numbers
import re
from collections.abc import Callable
from decimal import Decimal

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?"
_SIZE = re.compile(rf"\+?({_NUMBER})\s*(?:(%)|([kmgtp])(i?)b?|b|bytes?)?", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}(,\d{3}){2,}(?![\d,])")
_EXAMPLES = "write it like 512MB, 2 GiB, 1.5e9 or 50%"


def _normalized(size: str | float) -> str:
    """Returns a size as lower-case text without thousands separators, or refuses it."""
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise ValueError(f"{size!r} is not a size; {_EXAMPLES}")
    text = " ".join(str(size).lstrip("\ufeff").split()).lower()
    if len(text) > 64:
        raise ValueError(f"a size has at most 64 characters; {_EXAMPLES}")
    if text.startswith(("-", "\N{MINUS SIGN}")):
        raise ValueError(f"the size {size!r} is negative")
    if _GROUPED.match(text):
        text = text.replace(",", "")
    if re.match(r"\d+,\d", text):
        raise ValueError(
            f"the comma in {size!r} is ambiguous: "
            f"write {str(size).replace(',', '')!r} or {str(size).replace(',', '.')!r}"
        )
    return text


def parse_size(size: str | float, whole: Callable[[], int] | None = None) -> int:
    """Returns the bytes in `2GB`, `2 gib`, `1.5e9` or `50%`, which is a share of `whole()`."""
    if not (match := _SIZE.fullmatch(_normalized(size))):
        raise ValueError(f"{size!r} is not a size; {_EXAMPLES}")
    number, percent, prefix, binary = Decimal(match[1]), match[2], match[3], match[4]
    if percent:
        if number > 100:
            raise ValueError(f"{size!r} is more than 100%")
        if whole is None:
            raise ValueError(f"a percentage has no meaning here; write {size!r} as a size")
        return int(number * whole() / 100)
    if prefix:
        number *= (1024 if binary else 1000) ** ("kmgtp".index(prefix) + 1)
    elif number != int(number):
        raise ValueError(f"{size!r} is not a whole number of bytes; add a unit, such as GiB or %")
    if number >= 1 << 62:
        raise ValueError(f"the size {size!r} is larger than any memory")
    return int(number)


def format_size(size: float | None, *, signed: bool = False) -> str:
    if size is None or math.isnan(size):
        return "unavailable"
    sign = "-" if size <= -0.005 else "+" if signed and size > 0 else ""
    value, unit = round(abs(float(size)), 2), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):
        if value < 1023.5:
            break
        value, unit = value / 1024, larger
    return f"{sign}{value:.0f} {unit}" if value >= 99.95 else f"{sign}{value:.3g} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def exact_size(size: int) -> str:
    """Returns a size as one word, such as `2GiB`, that `parse_size` reads back exactly."""
    word = format_size(size).replace(" ", "")
    return word if size > 0 and parse_size(word) == size else str(size)


def rough_time(seconds: float) -> str:
    """Returns a duration to two digits, such as "about 1.2 s"."""
    return "under 0.1 s" if seconds < 0.1 else f"about {float(f'{seconds:.2g}'):g} s"
