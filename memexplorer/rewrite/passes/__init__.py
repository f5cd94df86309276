"""The passes, with a file or a folder for each kind of step. `plan/kinds.py` lists them.

A pass is a function `changes(site)`. It looks at one high point of memory use, and yields a
`Change` for each edit that it can propose there. Its docstring opens with a before-and-after
example, which a test runs. Where an edit cannot be made, it raises `BlockedError`.

All passes share these files:

    site.py       what a pass is given, and the questions that it can ask
    steps.py      small questions about nodes, statements and expressions
    ownership.py  whether anything else may refer to an array
    origins.py    which variables are plain numbers on every run
    definitions.py  which statement last changed a variable
    facts.py      what decides an array's type, dtype and shape on every run
    proofs.py     which conditions therefore need no guard
    change.py     what a pass proposes
    spelling.py   pieces of new code
    guards.py     the conditions that new code asserts
    lifting.py    the statements that a guard may go above
    safety.py     the checks that every change must pass
"""
