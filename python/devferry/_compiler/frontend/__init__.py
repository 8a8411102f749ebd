"""From a Python function to the typed IR: `capture` takes its source, and `lower` types it."""
