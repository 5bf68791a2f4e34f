"""A loaded export, and how it moves from one version to the next."""
