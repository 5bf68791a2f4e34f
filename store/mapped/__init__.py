"""The kind of table that reads an export's files in place."""
