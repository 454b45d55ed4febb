"""Opens a model, generates its inputs, compares outputs and saves a result, for every tool."""
