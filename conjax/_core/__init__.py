"""The PyTree dataclass, batching, input conversion and checks."""
