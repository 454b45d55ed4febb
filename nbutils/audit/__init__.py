"""What both audits share: they run a call, watch its operations, and leave the model as it was."""
