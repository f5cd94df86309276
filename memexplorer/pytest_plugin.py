"""`@pytest.mark.gpumem`. The rest of the package is imported only for a test that has the mark."""

from collections.abc import Generator

import pytest

_USAGE = 'gpumem(peak=None, kept=None, space="gpu")'


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: fail the test if it needs or keeps more memory")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if (mark := item.get_closest_marker("gpumem")) is None:
        return (yield)
    from .api.measurement import track
    from .core.sizes import format_size, parse_size
    from .sources import session

    given = {word: size for word, size in mark.kwargs.items() if size is not None}
    space = given.pop("space", "gpu")
    has_only_bounds = given and given.keys() <= {"peak", "kept"} and not mark.args
    if not has_only_bounds or space not in ("gpu", "host"):
        pytest.fail(
            f'write the mark as {_USAGE}, with a peak or kept, and space "gpu" or "host"',
            pytrace=False,
        )
    try:
        bounds = {word: parse_size(size) for word, size in given.items()}
    except ValueError as error:
        raise pytest.fail.Exception(f"gpumem: {error}", pytrace=False) from None
    was_off = session.current() is None
    try:
        with track(item.name) as report:
            result = yield
        usage = getattr(report, space)
        if not usage.tracked:
            pytest.skip(f"the test passed, but gpumem cannot track the {space} here")
        kept = usage.net_bytes
        if space == "host":
            lines = report.lines
            # NumPy keeps a few small blocks of its own from the first use of a function.
            small = int(lines.net_bytes[(lines.space == "host") & (lines.line == 0)].sum())
            if 0 < small < 1 << 14:
                kept -= small
        # Where the peak is unavailable, the least that it can have been may still be too much.
        peak = report._span.gpu_peak if usage.peak_bytes is None else usage.peak_bytes
        figures = {"peak": peak, "kept": kept}
        over = [
            f"{word} {format_size(figures[word])} is over {given[word]} by "
            f"{format_size(figures[word] - bound)}"
            for word, bound in bounds.items()
            if figures[word] > bound
        ]
        if over:
            pytest.fail(f"gpumem: {'; '.join(over)}\n{report}", pytrace=False)
        if "peak" in bounds and usage.peak_bytes is None:
            pytest.skip("the test passed, but its peak is unavailable")
    finally:
        if was_off:
            session.stop()
    return result
