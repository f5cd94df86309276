"""From source and record to a graph, by running the code on descriptions of its values.

`flow.build` is the way in. The interpreter is one object, whose class is built up file by file:
`Machine`, `Doubts`, `Expressions`, `Loops`, `Calls`, `Objects`, `Lazy`, `Standard`, `Callbacks`,
`Statements`, `Classes`, `Matching`, `Imports`, `Managers` and `Interpreter`. What it fails to
follow becomes an opaque node, and the arrays which that code was given have escaped.
"""
