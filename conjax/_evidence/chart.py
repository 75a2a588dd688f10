"""Coordinates for the search, in which the start is 0 and a step of 1 is large, whatever the units of the data."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.domains import REAL, margin
from conjax._evidence.constraints import floor_of, specs_of, value_of
from conjax._numerics import linalg
from conjax._numerics.ascent import Terrain
from conjax._numerics.elementary import divide, epsilon, expand


class Chart:
    """Maps a flat vector to values of the tuned fields.

    A location moves in steps of `unit`, a scale by factors, and a matrix by an LDLᵀ factor in the basis of its start.
    A field that grows `per` another follows it, so that the way to an infinitely strong prior is along one axis.
    """

    def __init__(self, prior: Any, start: dict[str, Array], unit: Array) -> None:
        self.prior, self.start, self.unit = prior, start, unit
        self.specs = {name: spec for name, spec in specs_of(prior).items() if name in start}
        self.shapes = {name: self._shape(name) for name in self.specs}
        self.origin = jnp.zeros(sum(map(math.prod, self.shapes.values())), unit.dtype)

    def _is_matrix(self, name: str) -> bool:
        return self.specs[name].domain.is_matrix  # type: ignore[union-attr]

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = self.start[name].shape
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2) if self._is_matrix(name) else shape

    def _split(self, point: Array) -> dict[str, Array]:
        """One array per field, in its shape. A matrix gets its lower triangle."""
        ends, parts = np.cumsum([math.prod(shape) for shape in self.shapes.values()]), {}
        for (name, shape), part in zip(self.shapes.items(), jnp.split(point, ends[:-1]), strict=True):
            parts[name] = part.reshape(shape)
            if self._is_matrix(name):
                rows, columns = np.indices(self.start[name].shape[-2:])
                places = np.where(columns <= rows, rows * (rows + 1) // 2 + columns, 0)
                parts[name] = jnp.tril(parts[name][..., places])
        return parts

    def values(self, point: Array) -> dict[str, Array]:
        values: dict[str, Array] = {}
        for name, step in self._split(point).items():
            spec, start = self.specs[name], self.start[name]
            if spec.domain is REAL:
                value = start + self.unit * step
            elif self._is_matrix(name):
                factor = (jnp.tril(step, -1) + linalg.identity_like(step)) * jnp.exp(linalg.diagonal(step) / 2)[
                    ..., None, :
                ]
                root = linalg.matmul(linalg.cholesky(start / margin(start)), factor)
                value = linalg.symmetrize(linalg.matmul(root, root.mT)) * margin(start)
            else:
                if spec.together:  # the largest carries the others with it
                    leads = jnp.arange(start.shape[-1]) == start.argmax(-1, keepdims=True)
                    step += jnp.where(leads, 0, jnp.where(leads, step, 0).sum(-1, keepdims=True))
                floor = floor_of(self.prior, spec)
                value = floor + (start - floor) * jnp.exp(step)
            if (leader := self._leader(name)) is not None:
                value *= expand(divide(values[leader], self.start[leader]), len(spec.event))
            values[name] = value
        return values

    def _leader(self, name: str) -> str | None:
        leader, batch = (
            self.specs[name].per,
            self.start[name].shape[: self.start[name].ndim - len(self.specs[name].event)],
        )
        follows = leader in self.start and jnp.broadcast_shapes(self.start[leader].shape, batch) == batch
        return leader if follows else None

    def terrain(self) -> Terrain:
        logarithmic, resolution = [], []
        for name, shape in self.shapes.items():
            location = self.specs[name].domain is REAL
            logarithmic.append(jnp.full(math.prod(shape), not location))
            size = jnp.abs(self.start[name]) / self.unit if location else jnp.ones(shape, self.unit.dtype)
            resolution.append(epsilon(size) * size.ravel())
        return Terrain(jnp.concatenate(logarithmic), jnp.concatenate(resolution))

    def at_boundary(self, flags: Array) -> dict[str, Array]:
        """Booleans in each field's shape. A matrix marks on its diagonal the directions that reached a limit."""
        marks = self._split(flags)
        for name, mark in marks.items():
            if self._is_matrix(name):
                marks[name] = mark & jnp.eye(mark.shape[-1], dtype=bool)
            if self.specs[name].together:
                marks[name] = mark | jnp.take_along_axis(mark, self.start[name].argmax(-1, keepdims=True), -1)
            if (leader := self._leader(name)) is not None:
                marks[name] |= expand(marks[leader], len(self.specs[name].event))
        return marks


def candidates(prior: Any, names: tuple[str, ...], guesses: list[dict[str, Array]]) -> dict[str, Array]:
    """The prior's own values and the model's guesses, in the shapes of the fields, stacked along a new first axis."""
    specs, own = specs_of(prior), {name: value_of(prior, name) for name in names}

    def complete(guess: dict[str, Array], name: str) -> Array:
        value, spec = guess[name], specs[name]
        if spec.per:
            leader = guess[spec.per] if spec.per in names else value_of(prior, spec.per).mean()
            value = value * leader
        return jnp.broadcast_to(value, own[name].shape).astype(own[name].dtype)

    return {name: jnp.stack([own[name], *(complete(guess, name) for guess in guesses)]) for name in names}
