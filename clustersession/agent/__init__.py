"""The agent: on each node, it starts and stops workers, and reports their output and load."""
