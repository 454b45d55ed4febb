"""GroupNorm: a reference, then one file per back end."""
