"""The streaming checkpoint converter."""
