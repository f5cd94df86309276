import numpy as np
import pytest

from memexplorer.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2 * 10**9),
        ("2gb", 2 * 10**9),
        (" 2\N{NO-BREAK SPACE}gib\r\n", 2 * 2**30),
        ("512M", 512 * 10**6),
        ("512Mi", 512 * 2**20),
        ("1.5e9", 15 * 10**8),
        ("1_000_000", 10**6),
        ("1,073,741,824 bytes", 2**30),
        (".5 KiB", 512),
        ("50 %", 500),
        (np.int64(7), 7),
        (1.5e9, 15 * 10**8),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, lambda: 1000) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,500 MB", "ambiguous"),
        ("1,5 GB", "ambiguous"),
        ("-1GB", "negative"),
        (-1, "negative"),
        ("150%", "more than 100%"),
        (0.5, "add a unit"),
        ("lots", "not a size"),
        ("", "not a size"),
        (float("nan"), "not a size"),
        (True, "not a size"),
        ("1e999", "larger than any memory"),
        ("9" * 10_000, "64 characters"),
    ],
)
def test_a_bad_size_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_size(text, lambda: 1000)


def test_sizes_as_people_read_them():
    sizes = [0, 1023, 1536, 2**20 - 1, 256 * 2**20, -(2**30), None]
    shown = ["0 B", "1023 B", "1.5 KiB", "1 MiB", "256 MiB", "-1 GiB", "unavailable"]
    assert [format_size(size) for size in sizes] == shown
