"""Training scripts that run in a session, under torchrun, or under plain python."""
