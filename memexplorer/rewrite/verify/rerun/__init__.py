"""Compares the results of edited cells, once they have run again, with those of the old code."""
