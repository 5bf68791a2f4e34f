"""Finds the Python state that a captured function reads and changes, and guards it."""
