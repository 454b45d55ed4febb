"""float16 in PyTorch's modules."""
