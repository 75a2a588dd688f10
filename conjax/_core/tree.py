"""The frozen PyTree dataclass behind every family, statistic and distribution."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from conjax._core.checks import checked, is_concrete, require, shield, spoil_events
from conjax._core.domains import Domain
from conjax._core.inputs import Input, as_field, promote
from conjax._numerics.elementary import accumulate, expand
from conjax._numerics.twofold import Twofold


class Leaf:
    """For type checkers: a field that takes any `Input`, and holds an array."""

    def __get__(self, tree: object, owner: object = None) -> Array:
        raise NotImplementedError

    def __set__(self, tree: object, value: Input) -> None:
        raise NotImplementedError


class Spec(NamedTuple):
    """What a field holds."""

    domain: Domain | None = None
    event: str = ""  # one letter per event axis; equal letters are equal sizes
    known: bool = False  # a known quantity, which is tuned only when named
    running: bool = False  # a running total, kept together with its rounding error in the leaf `_<name>_low`
    per: str | None = None  # the field that this one grows in proportion to as the prior gets stronger
    above: str | None = None  # for degrees of freedom, the event axis whose size less 1 they must exceed
    hint: str = ""  # what to do about a value outside the domain
    together: bool = False  # whether its elements grow in proportion to each other as the prior gets stronger
    collapses: str | None = None  # "low" or "high": the end at which the prior's intervals have no width


def field(domain: Domain, event: str = "", *, default: Any = dataclasses.MISSING, **spec: Any) -> Any:
    """A constructor argument that is a leaf."""
    return dataclasses.field(default=default, metadata={"spec": Spec(domain, event, **spec)})


def private(event: str = "", *, init: Literal[False] = False, replaceable: bool = False, **spec: Any) -> Any:
    """A leaf that users do not give, and is `None` until it is set. `dataclasses.replace` keeps a `replaceable` one."""
    return dataclasses.field(init=replaceable, repr=False, default=None, metadata={"spec": Spec(None, event, **spec)})


def hidden(default: Any, *, init: Literal[False] = False) -> Any:
    """A static field that users do not give."""
    return dataclasses.field(init=init, repr=False, default=default)


class BatchIndexError(IndexError, ValueError):
    """An index outside the batch."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field, private, hidden))
class Tree:
    """Subclasses are frozen dataclasses and PyTrees, whose leaves are batch axes followed by event axes.

    Fields declared with `field` or `private` are leaves, and any others are static. Unflattening bypasses the
    constructor, so its checks never meet gradients or placeholders.
    """

    _specs: ClassVar[dict[str, Spec]]
    _statics: ClassVar[tuple[str, ...]]
    _generates_init: ClassVar[bool] = True
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(
            dataclasses.dataclass(frozen=True, eq=False, repr=False, init=cls._generates_init)(cls)
        )
        specs = {f.name: f.metadata["spec"] for f in fields if "spec" in f.metadata}
        cls._specs = specs | {f"_{name}_low": Spec(event=s.event) for name, s in specs.items() if s.running}
        cls._statics = statics = tuple(f.name for f in fields if f.name not in specs)
        names = tuple(cls._specs)
        keys = [jax.tree_util.GetAttrKey(name) for name in names]

        def flatten(tree: Tree) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(tree)
            return [values.get(name) for name in names], tuple([getattr(tree, name) for name in statics])

        def flatten_with_keys(tree: Tree) -> tuple[list[Any], tuple[Any, ...]]:
            leaves, static = flatten(tree)
            return list(zip(keys, leaves, strict=True)), static

        def unflatten(static: tuple[Any, ...], leaves: Any) -> Tree:
            tree = object.__new__(cls)
            vars(tree).update(zip(names + statics, (*leaves, *static), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    # Construction

    def __post_init__(self) -> None:
        values = vars(self)
        for name in self._arguments():
            optional = values[name] is None and self.__dataclass_fields__[name].default is None
            if not optional and not isinstance(values[name], Tree):
                values[name] = as_field(name, values[name])
        with constants_folded(self):
            values.update(vars(_construct(self)))

    @classmethod
    @functools.cache
    def _arguments(cls) -> tuple[str, ...]:
        """The leaves that the constructor takes."""
        return tuple(name for name, spec in cls._specs.items() if spec.domain)

    def _consistent(self) -> Array | bool:
        """Requirements that tie the constructor's arguments together."""
        return True

    def _complete(self) -> Self:
        """Set the private leaves of a new object."""
        return self._with(**{name: vars(self)[name] for name, spec in self._specs.items() if spec.running})

    @classmethod
    def _make(cls, *arguments: Any, **keywords: Any) -> Self:
        """Build from arrays that are valid, or NaN, by construction."""
        tree = object.__new__(cls)
        vars(tree).update(zip(cls._arguments(), arguments, strict=False), **keywords)
        return tree._complete()

    def _with(self, **changes: Any) -> Self:
        """Replace leaves without checks. The rounding error of a replaced running total starts afresh."""
        tree = object.__new__(type(self))
        running = {name: v for name, v in changes.items() if f"_{name}_low" in self._specs}
        lows = {f"_{name}_low": None if v is None else jnp.zeros_like(v) for name, v in running.items()}
        vars(tree).update(vars(self) | lows | changes)
        return tree

    def _pair(self, name: str) -> Twofold:
        """A running total and its rounding error."""
        return Twofold(vars(self)[name], jax.lax.stop_gradient(vars(self)[f"_{name}_low"]))

    def _with_pairs(self, **pairs: tuple[Array, Array]) -> Self:
        lows = {f"_{name}_low": low for name, (_, low) in pairs.items()}
        return self._with(**{name: high for name, (high, _) in pairs.items()}, **lows)

    def _plus(self, **increments: Any) -> Self:
        """Add to running totals, so that a million small increments equal their sum."""
        return self._with_pairs(**{name: accumulate(*self._pair(name), step) for name, step in increments.items()})

    # Validity

    def _sizes(self) -> dict[str, int]:
        """The size of each event axis, by its letter."""
        sizes: dict[str, int] = {}
        for name, leaf, event in self._items():
            if leaf.ndim < len(event) or any(
                sizes.setdefault(letter, size) != size
                for letter, size in zip(event, leaf.shape[leaf.ndim - len(event) :], strict=True)
            ):
                wanted = ", ".join(["...", *(str(sizes.get(letter, letter)) for letter in event)])
                raise ValueError(f"`{name}` must have shape ({wanted}), but has shape {leaf.shape}.")
        return sizes

    def _in_domains(self, matrices: bool) -> Array:
        """Whether each member's fields are in their domains. Matrices, which need factorising, count on request."""
        valid = jnp.array(True)
        for name, leaf, event in self._items():
            if domain := self._specs.get(name, Spec()).domain:
                message = f"`{name}` of {type(self).__name__} must be {domain.description}"
                if not domain.is_matrix:
                    ok = require(
                        domain.contains(leaf), message + ", but holds {}." + self._specs.get(name, Spec()).hint, leaf
                    )
                    valid &= ok.all(tuple(range(-len(event), 0)))
                elif matrices:
                    valid &= require(domain.contains(leaf), message + ". No jitter is added: mend it first.")
        return valid

    def _checked(self) -> Self:
        """Everything that a constructor checks. Each field is spoiled over its own batch axes, and keeps its shape."""
        _ = self._sizes(), self.batch_shape
        ok = self._in_domains(matrices=True) & self._consistent()

        def spoil_own(leaf: Array, axes: int) -> Array:
            batch = leaf.shape[: leaf.ndim - axes]
            valid = ok.reshape((1,) * (len(batch) - ok.ndim) + ok.shape)
            extra = valid.ndim - len(batch)
            shared = tuple(i for i in range(valid.ndim) if i < extra or batch[i - extra] == 1)
            valid = valid.any(shared, keepdims=True) | (ok.size == 0)
            return spoil_events(leaf, valid.reshape(valid.shape[extra:]), axes)

        return self._map(spoil_own)

    def _validated(self) -> Self:
        """NaN for members that an optimiser or `jax.tree.map` has moved out of their domain."""
        return self._spoil(self._in_domains(matrices=False))

    def _spoil(self, ok: Array) -> Self:
        return self._map(lambda leaf, axes: spoil_events(leaf, ok, axes))

    def _shielded(self, ok: Array) -> Self:
        """The same values, with no derivative where `ok` is false. Put it before a formula that gives NaN there."""
        return self._map(lambda leaf, axes: shield(leaf, expand(ok, axes)))

    def _blanked(self, ok: Array) -> Self:
        """NaN for members that are valid but have no answer. Unlike `_spoil`, it leaves derivatives finite."""
        return self._map(lambda leaf, axes: jnp.where(expand(ok, axes), leaf, jnp.nan))

    def _witness(self) -> Array | None:
        """A leaf that holds NaN for every spoiled member."""
        return min((leaf for _, leaf, _ in self._items()), key=jnp.size, default=None)

    # Batches

    def _items(self) -> Iterator[tuple[str, Array, str]]:
        """The name, value and event letters of every leaf, those of nested trees too."""
        for name, spec in self._specs.items():
            value = vars(self).get(name)
            if isinstance(value, Tree):
                yield from ((f"{name}.{inner}", leaf, event) for inner, leaf, event in value._items())
            elif value is not None:
                yield name, value, spec.event

    def _map(self, function: Callable[..., Array], *others: Self) -> Self:
        """Apply `function(leaf, number of event axes, *the other trees' leaves)` to every leaf."""
        changes: dict[str, Any] = {}
        for name, spec in self._specs.items():
            value, rest = vars(self).get(name), [vars(other).get(name) for other in others]
            if isinstance(value, Tree):
                changes[name] = value._map(function, *rest)  # type: ignore[arg-type]
            elif value is not None:
                changes[name] = function(value, len(spec.event), *rest)
        return self._with(**changes)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the fields, broadcast together."""
        shapes = {name: leaf.shape[: leaf.ndim - len(event)] for name, leaf, event in self._items()}
        return broadcast_batches(shapes)

    def broadcast_to(self, shape: int | tuple[int, ...]) -> Self:
        """The same object with every leaf at this batch shape, as `jax.vmap` and `lax.scan` need it."""
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if broadcast_batches({"self": self.batch_shape, "shape": shape}) != shape:
            raise ValueError(f"A batch of shape {self.batch_shape} cannot be broadcast to `shape` {shape}.")
        return self._map(lambda leaf, axes: jnp.broadcast_to(leaf, shape + leaf.shape[leaf.ndim - axes :]))

    def _full(self) -> Self:
        return self.broadcast_to(self.batch_shape)

    def __getitem__(self, index: Any) -> Self:
        """Index the batch as an array would be indexed."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(_as_index(p) for p in parts)
        stand_ins = tuple(np.zeros(p.shape, int) if isinstance(p, jax.core.Tracer) else p for p in parts)
        try:
            np.broadcast_to(False, self.batch_shape)[stand_ins]
        except IndexError as error:
            raise BatchIndexError(f"The index does not fit a batch of shape {self.batch_shape}: {error}") from None
        parts += () if any(p is ... for p in parts) else (...,)
        take = lambda leaf, axes: leaf.at[parts + (slice(None),) * axes].get(mode="fill", fill_value=np.nan)
        return self._full()._map(take)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} is not a batch, so it cannot be iterated over.")
        return (self[i] for i in range(self.batch_shape[0]))

    def __repr__(self) -> str:
        shown = {f.name: vars(self)[f.name] for f in dataclasses.fields(self) if f.repr}
        return format_call(type(self).__name__, shown)


def _as_index(part: Any) -> Any:
    if not isinstance(part, list | range) and not hasattr(part, "to_numpy"):
        return part
    return np.asarray(part, None if len(part) else int)


def format_call(name: str, arguments: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, jax.Array | np.ndarray) and is_concrete(value):
            text = np.array2string(np.asarray(value), separator=", ", threshold=16, formatter={"all": str})
            return " ".join(text.split())
        return repr(value)

    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in arguments.items())})"


def broadcast_batches(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*set(shapes.values()))
    except ValueError:
        listed = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items() if shape and name[0] != "_")
        raise ValueError(f"These batch shapes do not broadcast together: {listed}.") from None


def constants_folded(arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Evaluate on concrete arguments now, even under `jit`, so that a mistake in them raises."""
    return jax.ensure_compile_time_eval() if is_concrete(arguments) else contextlib.nullcontext()


@checked
def _construct(tree: Tree) -> Tree:
    return promote(tree)._checked()._complete()
