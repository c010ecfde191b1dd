"""How typed messages travel between our processes."""
