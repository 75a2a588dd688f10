"""Linear regression: one core, three noise models, and priors that take their size from the data."""
