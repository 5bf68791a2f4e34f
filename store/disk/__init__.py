"""Tables whose rows lie mostly on disk."""
