"""Runs cells. They bypass the machine, since one of its turns takes longer than a short cell."""
