"""One node of a session's Ray cluster. Ray's private interfaces are used only in this package."""
