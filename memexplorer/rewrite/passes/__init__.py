"""One file per kind of change. Each pass looks at one high point of a graph, and proposes changes.

A pass's docstring opens with an example, which a test runs.
"""
