"""Where models live: a folder or a hub id, writing whole or not at all, and the cache."""
