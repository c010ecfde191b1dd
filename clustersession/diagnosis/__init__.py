"""Rules that tell the first cause of a failure from its echoes. No I/O."""
