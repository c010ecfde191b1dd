"""With `login=`: stands in for a controller that runs on the cluster's login host."""
