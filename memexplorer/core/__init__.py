"""The tracking core: the recorder, plain records and queries on them."""
