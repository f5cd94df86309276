"""Runs the old and the new statements of each change on private data, and compares them."""
