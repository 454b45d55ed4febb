"""Keeps the attention masks of transformers' Swin models on the device."""
