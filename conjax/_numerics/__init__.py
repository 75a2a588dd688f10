"""Special functions, sums and linear algebra. Nothing here knows about priors or data."""
