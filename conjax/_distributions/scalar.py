"""What distributions of one number share."""

from conjax._distributions.base import Distribution


class ScalarDistribution(Distribution):
    """A batch of distributions on the real line."""
