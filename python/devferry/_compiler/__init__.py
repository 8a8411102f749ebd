"""The compiler from a subset of Python to the portable C dialect.

frontend/  `capture` turns a function into a `Definition`, which is plain data. `lower` infers the
           types in its syntax tree for given argument types, and builds the IR.
passes/    Analyses and rewrites of the IR.
emitter/   `emit` runs the passes and prints the IR as C.

`translate` is the entry point from a `Definition` to C. The other modules at this level, such as
`ir`, `types` and `values`, are shared by the three folders and import nothing from them.
"""
