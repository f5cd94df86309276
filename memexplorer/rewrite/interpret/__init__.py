"""From source and record to a graph, by running the code on descriptions of its values."""
