"""Copies files between hosts."""
