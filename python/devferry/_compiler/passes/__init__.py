"""Analyses and rewrites of the IR. They are independent of both Python and C syntax."""
