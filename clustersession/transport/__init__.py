"""Reaches a host through a provider: its agent, its files, or a program of ours there."""
