"""The reader of each kind of file."""
