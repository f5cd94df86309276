"""What each library call does to shapes, axes and memory.

`table.py` has a row for each call, and `backends.py` a record for each library. A row names a rule:
a function that takes the `Call` and its arguments, by the library's own names, and returns an
`Effect`. A rule raises `NotUnderstoodError` for arguments that it does not model.
"""
