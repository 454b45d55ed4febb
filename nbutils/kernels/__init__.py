"""Kernels: for each, a reference in plain torch and one file per back end."""
