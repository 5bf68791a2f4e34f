"""A regression on the ids that is solved exactly, and blended with the network."""
