"""Notebooks of any length, for seeing how the cost of a plan grows."""

_STEPS = ("np.sin({0}) + 1", "np.cumsum({0}) / len({0})", "np.sort({0}) * 0.5", "{0} - {0}.mean()")
_START = "import numpy as np\na0 = np.ones(2**15)\nx0 = 1"
_PEAK = "big = np.ones(2**20)\ntop = float((np.exp(big) + np.sin(big) * np.cos(big)).max())"


def of_scalars(count):
    """Each cell has three statements on numbers, and the last has a peak to lower."""
    cells = (f"x{i + 1} = x{i} + 1\ny{i} = x{i} * 2\nz{i} = y{i} - 3" for i in range(count - 2))
    return [_START, *cells, _PEAK]


def of_arrays(count):
    """Each cell makes an array from that of the cell above it."""
    steps = (_STEPS[i % 4].format(f"a{i}") for i in range(count - 1))
    return [_START, *(f"a{i} = {step}\nprint(a{i}.max())" for i, step in enumerate(steps, 1))]


def of_appends(count):
    """Two nested loops append about so many numbers to a list."""
    loops = "for i in range({0}):\n    for j in range({0}):\n".format(round(count**0.5))
    return [_START, f"r = []\n{loops}        r.append(np.zeros((i, j)).sum())", _PEAK]
