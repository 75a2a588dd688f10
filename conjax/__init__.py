"""Exact conjugate Bayesian inference as a differentiable JAX layer."""

from conjax._distributions.beta import Beta, Dirichlet
from conjax._distributions.counts import BetaBinomial, DirichletMultinomial, NegativeBinomial
from conjax._distributions.gamma import Gamma, InverseGamma, Lomax, ScaledInverseChiSquared
from conjax._distributions.multivariate import MatrixStudentT, MultivariateNormal, MultivariateStudentT
from conjax._distributions.normal import Normal, StudentT
from conjax._distributions.wishart import InverseWishart, Wishart
from conjax._evidence.constraints import constrain, unconstrain
from conjax._evidence.fit import maximize_evidence
from conjax._evidence.search import Fit
from conjax._families.beta_probability import BetaProbability
from conjax._families.dirichlet_probabilities import DirichletProbabilities
from conjax._families.gamma_precision import GammaPrecision
from conjax._families.gamma_rate import GammaHazard, GammaRate
from conjax._families.multivariate_normal_mean import MultivariateNormalMean
from conjax._families.normal_gamma import NormalGamma, NormalInverseChiSquared, NormalInverseGamma
from conjax._families.normal_mean import NormalMean
from conjax._families.normal_wishart import NormalInverseWishart, NormalWishart
from conjax._regression.normal import NormalRegression
from conjax._regression.normal_inverse_gamma import NormalInverseGammaRegression
from conjax._regression.normal_inverse_wishart import NormalInverseWishartRegression
from conjax._regression.structured import ARD, GPrior, Ridge
from conjax._statistics.moments import Moments, VectorMoments
from conjax._statistics.regression import RegressionMoments
from conjax._statistics.totals import Totals
from conjax._storage import load, save

__all__ = [
    "ARD",
    "Beta",
    "BetaBinomial",
    "BetaProbability",
    "Dirichlet",
    "DirichletMultinomial",
    "DirichletProbabilities",
    "Fit",
    "GPrior",
    "Gamma",
    "GammaHazard",
    "GammaPrecision",
    "GammaRate",
    "InverseGamma",
    "InverseWishart",
    "Lomax",
    "MatrixStudentT",
    "Moments",
    "MultivariateNormal",
    "MultivariateNormalMean",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalInverseChiSquared",
    "NormalInverseGamma",
    "NormalInverseGammaRegression",
    "NormalInverseWishart",
    "NormalInverseWishartRegression",
    "NormalMean",
    "NormalRegression",
    "NormalWishart",
    "RegressionMoments",
    "Ridge",
    "ScaledInverseChiSquared",
    "StudentT",
    "Totals",
    "VectorMoments",
    "Wishart",
    "constrain",
    "load",
    "maximize_evidence",
    "save",
    "unconstrain",
]
