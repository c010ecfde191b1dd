"""A cell worker: the lasting process of one rank, in which cells run."""
