"""Sessions as users hold them. This is where the client meets the runtimes."""
