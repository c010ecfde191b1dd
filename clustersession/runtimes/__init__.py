"""One folder for each runtime, with its policy, its node side and its client side."""
