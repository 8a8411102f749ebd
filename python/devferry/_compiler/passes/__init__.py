"""Analyses and rewrites of the IR. They know neither Python's syntax nor C's."""
