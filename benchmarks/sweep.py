"""Every model and method beside plain JAX, through each way of calling it.

    python benchmarks/sweep.py [words] [--all] [--scale 10]

Words choose models, methods and settings by name. A method meets two of its settings, which rotate from one model to
the next; with `--all`, or if a setting is named, it meets them all. Use jax 0.12 or later for the matrix models:
before that, the rivals' batched LAPACK calls can deadlock.
"""

import argparse
import statistics
from typing import NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import Contest
from jax.flatten_util import ravel_pytree
from scipy import optimize
from textbook import MODELS, Over

import conjax as cj


class Setting(NamedTuple):
    name: str
    members: int | None  # of the batch, or the groups, or the steps of a scan
    rows: int  # each
    keyword: str | None = None
    dtype: type = np.float32


SETTINGS = [
    Setting("batch", 20_011, 23),
    Setting("vmap", 3_001, 101, "weights"),
    Setting("groups", 9_973, 37, "groups"),
    Setting("jit", None, 300_007, "where", np.float64),
    Setting("double", 50_021, 5, None, np.float64),
    Setting("eager", None, 7),
    Setting("scan", 1_009, 3),
]


class Problem:
    """A model's data in a setting, and its two implementations lifted to that setting."""

    def __init__(self, model, setting, scale):
        rng, self.model, self.setting = np.random.default_rng(1), model, setting
        self.number, rows = setting.members and round(setting.members * scale), setting.rows
        self.is_batch = setting.name in ("batch", "vmap", "double", "scan")
        if self.is_batch:
            owners = np.arange(self.number)[:, None].repeat(rows, 1)
        elif self.number:
            owners = rng.integers(0, self.number, self.number * rows, np.int32)
        else:
            owners = np.zeros(round(rows * scale) if rows > 100 else rows, int)
        cast = lambda arrays: tuple(jnp.asarray(np.asarray(a, setting.dtype)) for a in arrays)
        self.fields, self.data = cast(model.fields), cast(model.draw(rng, self.number or 1, owners))
        extra = {"weights": cast([rng.integers(1, 3, owners.shape)])[0], "where": rng.random(owners.shape) < 0.9}
        self.keywords = {setting.keyword: jnp.asarray(extra.get(setting.keyword, owners))} if setting.keyword else {}
        self.prior = model.ours(self.fields)

    def call(self, prior, method, data, keywords):
        """Our method, natively or through `vmap`."""
        number = {"num_groups": self.number} if "groups" in keywords else {}
        one = lambda data, keywords: getattr(prior, method)(*data, **keywords, **number)
        return (jax.vmap(one) if self.setting.name == "vmap" else one)(data, keywords)

    def over(self, keywords):
        return Over(keywords.get("weights", keywords.get("where")), keywords.get("groups"), self.number)

    def each(self, function):
        """A function of one member's arrays, mapped over a batch."""
        return jax.vmap(function) if self.is_batch else function

    def sums(self, data, keywords):
        def one(data, keywords):
            if "where" in keywords:  # a dropped row may hold NaN
                data = [jnp.where(keywords["where"], column.T, 1).T for column in data]
            return self.model.sums(self.over(keywords), *data)

        return self.each(one)(data, keywords)

    def apply(self, formula, fields, sums):
        one = lambda *sums: formula(fields, *sums)
        return (jax.vmap(one) if self.number else one)(*sums)

    def plain(self, formula, fields, data, keywords):
        if not self.is_batch:
            return self.apply(formula, fields, self.sums(data, keywords))
        return jax.vmap(lambda data, keywords: formula(fields, *self.model.sums(self.over(keywords), *data)))(
            data, keywords
        )

    def contest(self, ours, rival, mine, theirs, *arguments, tolerance=2e-3, library="JAX"):
        """`ours(mine, *arguments)` against `rival(theirs, *arguments)`."""
        compiled = (lambda function: function) if self.setting.name == "eager" else jax.jit
        if library == "JAX":
            rival = compiled(rival)
        return Contest(
            "", (mine, *arguments), compiled(ours), {library: lambda _, *rest: rival(theirs, *rest)}, tolerance
        )

    def on_data(self, ours, rival, **options):
        return self.contest(ours, rival, self.prior, self.fields, self.data, self.keywords, **options)

    def posteriors(self):
        ours = jax.jit(lambda *arguments: self.call(self.prior, "update", *arguments))(self.data, self.keywords)
        return ours, jax.jit(lambda *a: self.plain(self.model.update, self.fields, *a))(self.data, self.keywords)


def update(p):
    def ours(prior, *arguments):
        posterior = p.call(prior, "update", *arguments)
        return p.model.head(posterior), posterior

    return p.on_data(ours, lambda *arguments: p.plain(p.model.update, *arguments))


def evidence(p):
    if p.setting.name != "scan":
        ours = lambda prior, *arguments: p.call(prior, "log_marginal_likelihood", *arguments)
        return p.on_data(ours, lambda *arguments: p.plain(p.model.evidence, *arguments))

    def rival(fields, data, _):
        def step(total, rows):
            total = jax.tree.map(jnp.add, total, p.model.sums(Over(), *rows))
            return total, p.model.evidence(fields, *total)

        nothing = jax.tree.map(lambda a: jnp.asarray(a, data[0].dtype), p.model.sums(Over(), *(a[0, :0] for a in data)))
        return jax.lax.scan(step, nothing, data)[1][-1]

    return p.on_data(lambda prior, data, _: jax.lax.scan(lambda f, d: f.condition(*d), prior, data)[1].sum(), rival)


def gradient(p):
    """In the fields of the prior."""
    ours = lambda fields, *arguments: p.call(p.model.ours(fields), "log_marginal_likelihood", *arguments).sum()
    rival = lambda *arguments: p.plain(p.model.evidence, *arguments).sum()
    slope = lambda function: lambda *arguments: ((all := jax.grad(function)(*arguments))[-1], all)
    return p.contest(slope(ours), slope(rival), p.fields, p.fields, p.data, p.keywords, tolerance=2e-2)


def predictive(p):
    """The log density of the rows under their own posterior."""
    one = lambda posterior, data: p.model.predict(posterior, *data).log_prob(p.model.observed(*data))
    native = lambda posterior, data: one(posterior if p.model.has_features else posterior[:, None], data)
    ours = {"vmap": jax.vmap(one), "batch": native, "double": native}.get(p.setting.name, one)
    return p.contest(ours, p.each(lambda fields, data: p.model.log_predictive(fields, *data)), *p.posteriors(), p.data)


def quantile(p):
    """The 97.5% point of the first parameter. JAX has no quantiles but the normal's, so SciPy stands in."""

    def ours(posterior):
        marginal = posterior.marginals()[0]
        return marginal.quantile(0.975) if hasattr(marginal, "quantile") else marginal.interval(0.95)[1]

    (mine, theirs), library = p.posteriors(), p.model.upper_uses
    theirs = theirs if library == "JAX" else [np.asarray(field, float) for field in theirs]
    return p.contest(ours, lambda fields: p.model.upper(*fields), mine, theirs, library=library)


def sample(p):
    """One draw for each member. The answers compared are the mean sizes of the first parameter."""
    size = lambda draws: (jnp.abs(draws[0]).mean(), draws)
    ours = lambda posterior, key: size(posterior.sample(key))
    rival = lambda fields, key: size(jax.vmap(p.model.sample)(jax.random.split(key, p.number), *fields))
    return p.contest(ours, rival, *p.posteriors(), jax.random.key(0), tolerance=0.05)


def by_row(p, method, others):
    """Log densities of the rows, each given `others(its sums, the groups)`."""

    def ours(prior, data, keywords):
        densities = p.call(prior, method, data, keywords).log_prob(p.model.observed(*data))
        return densities.mean(), densities

    def one(fields, data, keywords):
        over = p.over(keywords)
        if method == "leave_one_out" and p.model.left_out:
            sums, weights = p.model.sums(over, *data), 1 if over.weights is None else over.weights
            if over.groups is None:
                return p.model.left_out(p.model.update(fields, *sums), weights, *data)
            at_rows = [field[over.groups] for field in p.apply(p.model.update, fields, sums)]
            return jax.vmap(lambda own, row: p.model.left_out(own, 1, *(a[None] for a in row))[0])(at_rows, data)
        own = p.model.sums(Over(over.weights, apart=True), *data)
        row = lambda sums, row: p.model.log_predictive(p.model.update(fields, *sums), *(a[None] for a in row))[0]
        return jax.vmap(row)([others(values, over.groups) for values in own], data)

    rival = lambda fields, *arguments: ((all := p.each(lambda *a: one(fields, *a))(*arguments)).mean(), all)
    return p.on_data(ours, rival, tolerance=2e-2)


def leave_one_out(p):
    total = lambda own, ids: own.sum(0) if ids is None else jax.ops.segment_sum(own, ids, p.number)[ids]
    return by_row(p, "leave_one_out", lambda own, ids: total(own, ids) - own)


def one_step_ahead(p):
    def earlier(own, ids):
        if ids is None:
            return jnp.cumsum(own, 0) - own
        order = jnp.argsort(ids)
        starts = (jnp.diff(ids[order], prepend=-1) != 0).reshape(-1, *(1,) * (own.ndim - 1))
        join = lambda a, b: (jnp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1])
        return jnp.zeros_like(own).at[order].set(jax.lax.associative_scan(join, (own[order], starts))[0]) - own

    return by_row(p, "one_step_ahead", earlier)


def fit(p):
    """Of the positive scalar fields, with the rival driven by SciPy's L-BFGS-B."""
    if not p.model.positive:
        return None
    start, unravel = ravel_pytree([jnp.log(p.fields[i]) for i in p.model.positive])

    def loss(point, sums):
        tuned = dict(zip(p.model.positive, map(jnp.exp, unravel(point)), strict=True))
        return -p.apply(p.model.evidence, [tuned.get(i, field) for i, field in enumerate(p.fields)], sums).mean()

    summarise, with_slope = jax.jit(p.sums), jax.jit(jax.value_and_grad(loss))

    def rival(_, data, keywords):
        sums = summarise(data, keywords)
        objective = lambda point: tuple(np.asarray(a, float) for a in with_slope(point.astype(start.dtype), sums))
        return -p.number * optimize.minimize(objective, start, jac=True, method="L-BFGS-B").fun

    def ours(prior, data, keywords):
        names, number = [p.model.names[i] for i in p.model.positive], p.number if "groups" in keywords else None
        found = cj.maximize_evidence(prior, *data, tune=names, num_groups=number, **keywords)
        return found.log_marginal_likelihood, found

    return p.on_data(ours, rival, library="JAX and SciPy")


METHODS = {
    update: "batch vmap groups jit double eager",
    evidence: "batch vmap groups jit double eager scan",
    gradient: "batch vmap groups jit double eager",
    predictive: "batch vmap jit double eager",
    quantile: "batch double",
    sample: "batch double",
    leave_one_out: "batch vmap groups jit double eager",
    one_step_ahead: "batch vmap groups jit double eager",
    fit: "groups double",
}


def chosen(words, everything):
    """The (model, method, setting) to run."""
    pick = lambda items, name: [item for item in items if name(item) in words] or list(items)
    for i, model in enumerate(MODELS):
        for j, (method, names) in enumerate(METHODS.items()):
            settings = [setting for setting in pick(SETTINGS, lambda s: s.name) if setting.name in names.split()]
            if model in pick(MODELS, lambda m: type(m).__name__) and method in pick(METHODS, lambda m: m.__name__):
                if not everything and not any(setting.name in words for setting in SETTINGS):
                    settings = [settings[(2 * i + j + k) % len(settings)] for k in range(2)]
                yield from ((model, method, setting) for setting in settings)


def print_summary(ratios):
    """The geometric mean and least of the ratios, by method and by setting."""
    print("\n| | " + " | ".join(setting.name for setting in SETTINGS) + " |\n|---|" + "--:|" * len(SETTINGS))
    for method in METHODS:
        cells = [ratios.get((method, setting)) for setting in SETTINGS]
        shown = [f"{statistics.geometric_mean(cell):.1f} ({min(cell):.1f})" if cell else "" for cell in cells]
        print(f"| {method.__name__} | " + " | ".join(shown) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    harness.print_header()
    results, ratios = [], {}
    for model, method, setting in chosen(options.words, options.all):
        with jax.enable_x64(setting.dtype is np.float64):
            if contest := method(Problem(model, setting, options.scale)):
                name = f"{type(model).__name__}, {method.__name__}, {setting.name}"
                results.append(harness.run(contest._replace(name=name), seconds=0.15, rest=0))
                ratios.setdefault((method, setting), []).extend(results[-1].ratios.values())
                harness.print_row(results[-1])
        if len(results) % 8 == 0:
            jax.clear_caches()  # hundreds of compiled programs would exhaust the memory mappings
    harness.print_means(results)
    print_summary(ratios)
