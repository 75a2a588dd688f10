"""Choose penalties by the evidence, with no folds, beside choosing them by cross-validation.

Data: the progress of diabetes in 442 patients (Efron, Hastie, Johnstone and Tibshirani, 2004), from scikit-learn.
The ten measurements and their products make 65 features.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import conjax as cj

X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
expand = make_pipeline(PolynomialFeatures(include_bias=False), StandardScaler()).fit(X)
X, X_test = expand.transform(X), expand.transform(X_test)
penalties = np.geomspace(1, 1e4, 60)

ridge = cj.maximize_evidence(cj.Ridge(), X, y)
ard = cj.maximize_evidence(cj.ARD(np.ones(X.shape[1])), X, y)
ridge_cv = RidgeCV(penalties, store_cv_results=True).fit(X, y)
kept = ~ard.at_boundary["penalty"]
print(f"penalty by evidence: {ridge.prior.penalty:.1f}")
print(f"penalty by leave-one-out: {ridge_cv.alpha_:.1f}")
print(f"features that ARD keeps: {kept.sum()} of {len(kept)}")

print(f"\nRoot mean squared error on {len(y_test)} held-out patients")
for name, prediction in {
    "least squares": LinearRegression().fit(X, y).predict(X_test),
    "ridge by evidence": ridge.posterior.predictive(X_test).mean,
    "ridge by cross-validation": ridge_cv.predict(X_test),
    "ARD by evidence": ard.posterior.predictive(X_test).mean,
    "lasso by cross-validation": LassoCV(eps=0.01, max_iter=10_000).fit(X, y).predict(X_test),
}.items():
    print(f"{name}: {np.sqrt(np.mean((prediction - y_test) ** 2)):.2f}")

_, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
left.semilogx(penalties, cj.Ridge(penalties).log_marginal_likelihood(X, y))
left.axvline(float(ridge.prior.penalty), color="black", linestyle="--")
left.set(xlabel="ridge penalty", ylabel="log evidence")
middle.semilogx(penalties, ridge_cv.cv_results_.mean(0))
middle.axvline(ridge_cv.alpha_, color="black", linestyle="--")
middle.set(xlabel="ridge penalty", ylabel="leave-one-out squared error")
right.plot(ridge.posterior.loc, ".", label="ridge")
right.plot(ard.posterior.loc, "x", label="ARD")
right.set(xlabel="feature", ylabel="coefficient")
right.legend()
plt.savefig("ridge_and_ard.png")
