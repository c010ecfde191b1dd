"""The controller: one detached process a session, which runs the scheduler's effects."""
