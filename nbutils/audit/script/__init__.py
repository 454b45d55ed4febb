"""Audits a whole script, which runs unchanged in a process of its own."""
