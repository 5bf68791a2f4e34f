"""Lookups and their gradients on a GPU. Only distinct rows travel, in both directions."""
