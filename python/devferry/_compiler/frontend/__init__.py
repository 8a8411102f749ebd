"""The front end: `capture` extracts a Python function's source, and `lower` builds typed IR."""
