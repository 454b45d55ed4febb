"""Symmetric int8 and int4 weight quantization."""
