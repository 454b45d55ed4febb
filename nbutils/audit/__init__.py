"""The placement and shape audits. Both run a call, record its operations, and restore the model."""
