"""Compiled products with sparse matrices."""
