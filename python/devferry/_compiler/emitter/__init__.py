"""From the IR to the portable C dialect."""
