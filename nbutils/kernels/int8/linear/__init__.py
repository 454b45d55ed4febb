"""Multiplying by weights that stay integers."""
