"""The contract that all families share, then one file per model."""
