"""One colour per word, safe for colour-blind readers, on light and dark backgrounds."""

LIVE = "#2b83c9"
CACHED = "#9ccdf0"
SPILLED = "#7b5fd0"
OUTSIDE = "#e69f00"
DRIVER = "#909090"
GUESTS = ("#009e73", "#7b5fd0", "#b5a900", "#a8503c")  # the libraries beside CuPy, in order
OTHERS = "#cc79a7"
PEAK = "#e0620d"
GOOD = "#009e73"
GREY = "#858585"
FAINT = "rgba(128,128,128,0.13)"
RULE = "rgba(128,128,128,0.3)"
FREE = "rgba(128,128,128,0.22)"

# Bands take these in order, as they first appear. They are from Paul Tol's muted set, and `LIVE`.
HOLDERS = (LIVE, "#cc6677", "#44aa99", "#aa4499", "#999933", "#117733")
TEMPORARY = "#666d7c"
SMALL = "#bdbdbd"
FOR_THE_CHART = {
    "cached": CACHED,
    "outside": OUTSIDE,
    "spilled": SPILLED,
    "peak": PEAK,
    "good": GOOD,
}
