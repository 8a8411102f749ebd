"""The emitter: translates the IR to the portable C dialect."""
