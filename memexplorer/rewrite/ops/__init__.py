"""What each library call does to shapes, axes and memory. `table.py` has a row for each."""
