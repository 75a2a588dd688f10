"""Saving and loading, as one versioned `.npz` without pickle. The format is described in docs/saving.md."""

import dataclasses
import json
import math
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import conjax
from conjax._core.inputs import weaken
from conjax._core.tree import Tree
from conjax._evidence.search import Fit

VERSION = 1


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write families, statistics, distributions, fits, arrays and numbers, in nested dicts, lists and tuples too.

    The file appears whole or not at all: a write that fails leaves any old file as it was.
    """
    arrays: dict[str, Any] = {}
    manifest = json.dumps({"format": "conjax", "version": VERSION, "tree": _describe(tree, arrays)})
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {os.fspath(path)}: its folder does not exist.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. A damaged, foreign or newer file gets a `ValueError` that names it."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _Reader(archive, os.fstat(file.fileno()).st_size)
                manifest = json.loads(reader.array("manifest").tobytes())
                if manifest["format"] != "conjax":
                    raise ValueError("conjax did not write it")
                if manifest["version"] > VERSION:
                    raise ValueError(f"it has format version {manifest['version']}, so it needs a newer conjax")
                return reader.build(manifest["tree"])
        except ValueError as error:
            raise ValueError(f"Cannot load {os.fspath(path)}: {error}") from error
        except Exception as error:  # zipfile, NumPy and json each have several ways to meet a damaged file
            raise ValueError(f"Cannot load {os.fspath(path)}: it is damaged, or conjax did not write it.") from error


def _describe(node: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(node, jax.core.Tracer):
        raise TypeError("`tree` holds traced values. Call `save` outside `jit`, `vmap` and `grad`.")
    if isinstance(node, jax.Array | np.ndarray | np.generic) and not isinstance(node, np.ma.MaskedArray):
        if not (jnp.issubdtype(node.dtype, jnp.number) or node.dtype == bool):
            raise TypeError(f"`tree` holds an array of {node.dtype}. Only numbers and booleans can be saved.")
        name, value = str(len(arrays)), np.asarray(node)
        arrays[name] = value if value.dtype.isbuiltin != 2 else value.view(f"u{value.itemsize}")
        weak = isinstance(node, jax.Array) and node.weak_type
        kind = "weak" if weak else "jax" if isinstance(node, jax.Array) else "numpy"
        return {"type": kind, "name": name, "dtype": value.dtype.name}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) in (list, tuple):
        return {"type": type(node).__name__, "items": [_describe(item, arrays) for item in node]}
    if type(node) is dict:
        return {"type": "dict", "items": [[_describe(k, arrays), _describe(v, arrays)] for k, v in node.items()]}
    if isinstance(node, Tree | Fit) and getattr(conjax, type(node).__name__, None) is type(node):
        fields = {name.lstrip("_"): _describe(getattr(node, name, None), arrays) for name in _names(type(node))}
        return {"type": type(node).__name__, "fields": fields}
    raise TypeError(
        f"`tree` holds a {type(node).__name__}, which cannot be saved. Put its contents in a dict, as `_asdict()` does."
    )


def _names(cls: Any) -> list[str]:
    return [*cls._specs, *cls._statics] if issubclass(cls, Tree) else [f.name for f in dataclasses.fields(cls)]


@dataclasses.dataclass
class _Reader:
    archive: zipfile.ZipFile
    budget: int  # the bytes of the file that no array has claimed yet

    def array(self, name: str) -> np.ndarray:
        with self.archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            self.budget -= abs(math.prod(shape)) * dtype.itemsize
            if self.budget < 0:
                raise ValueError("it declares more data than it holds")
            member.seek(0)
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # the checksum is only compared at the end
                raise ValueError("an array is shorter than its data")
            return array

    def build(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match kind := node["type"]:
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(self.build, node["items"]))
            case "dict":
                return {self.build(key): self.build(value) for key, value in node["items"]}
            case "numpy" | "jax" | "weak":
                value = self.array(node["name"])
                if value.dtype.name != node["dtype"]:  # NumPy cannot name bfloat16, which is stored as its bits
                    value = value.astype(f"u{value.itemsize}", casting="equiv").view(jnp.dtype(node["dtype"]))
                return value if kind == "numpy" else _to_jax(value, kind == "weak")
        cls: Any = getattr(conjax, kind, None)
        if not (isinstance(cls, type) and issubclass(cls, Tree | Fit)):
            raise ValueError(f"it holds a {kind!r}, which is not one of conjax's classes")
        built = object.__new__(cls)
        vars(built).update({name: self.build(node["fields"][name.lstrip("_")]) for name in _names(cls)})
        if isinstance(built, Tree):
            _ = built._sizes(), built.batch_shape
            if any(vars(built)[f.name] is None and f.default is not None for f in dataclasses.fields(built)):
                raise ValueError(f"a {kind} in it lacks a field")
        return built


def _to_jax(value: np.ndarray, weak: bool) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise ValueError(f"it holds {value.dtype}, which JAX would narrow. Set `jax_enable_x64` first")
    return weaken(value) if weak and value.dtype == jnp.result_type(float) else jnp.asarray(value)
