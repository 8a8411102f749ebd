"""The compiler from a subset of Python to the portable C dialect.

`capture` turns a function into a `Definition`, which is plain data. `lower` types its syntax tree
for given argument types and builds the `ir`. `emit` prints that as C.
"""
