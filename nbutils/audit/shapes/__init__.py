"""Finds the shapes that change from batch to batch, each of which a static compiler must compile."""
