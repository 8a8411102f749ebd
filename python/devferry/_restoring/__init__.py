"""Loading into another library's arrays, into a template's form, and into existing objects.

The core matches names, checks and reads. This package walks Python's objects, and rebuilds them.
"""
