"""The named tuples that `sample`, `mode` and `marginals` return. They hold arrays or distributions."""

from typing import Any, NamedTuple


class Mean(NamedTuple):
    mean: Any


class Precision(NamedTuple):
    precision: Any


class MeanAndPrecision(NamedTuple):
    mean: Any
    precision: Any


class MeanAndVariance(NamedTuple):
    mean: Any
    variance: Any


class MeanAndCovariance(NamedTuple):
    mean: Any
    covariance: Any


class Coefficients(NamedTuple):
    coefficients: Any
    intercept: Any


class CoefficientsAndVariance(NamedTuple):
    coefficients: Any
    intercept: Any
    noise_variance: Any


class CoefficientsAndCovariance(NamedTuple):
    coefficients: Any
    intercept: Any
    noise_covariance: Any


class Probability(NamedTuple):
    probability: Any


class Probabilities(NamedTuple):
    probabilities: Any


class Rate(NamedTuple):
    rate: Any
