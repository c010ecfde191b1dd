"""The controller: one detached process a session, which runs the machine's effects."""
