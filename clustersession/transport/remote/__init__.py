"""What a host does on request: list, read and write files, describe itself, run a shell."""
