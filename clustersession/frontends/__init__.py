"""The command line and Jupyter."""
