"""An export's folder: writing its versions, and reading them. See docs/formats.md."""
