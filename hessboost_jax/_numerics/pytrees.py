"""Frozen dataclasses as pytrees, and questions about the arrays in them."""

import dataclasses
import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jax._src import tree_util
from jax.sharding import NamedSharding

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Marks a field as part of the tree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree. Rebuilding one from its leaves skips `__post_init__`.

    A method `_for_dispatch(children)` may swap the children for equal ones that a compiled function takes faster.
    """
    cls = dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr="__repr__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    paths = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(value: T) -> tuple[list[Any], tuple[Any, ...]]:
        # As stored, and not as a descriptor shows them. An old pickle may lack a field, which then has its default.
        stored = vars(value)
        children = [stored[name] if name in stored else getattr(value, name) for name in traced]
        return children, tuple(getattr(value, name) for name in fixed)

    def flatten_with_paths(value: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(value)
        return list(zip(paths, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        value = object.__new__(cls)
        vars(value).update(zip(fixed + traced, (*structure, *children), strict=True))
        return value

    def flatten_for_dispatch(value: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(value)
        return value._for_dispatch(children), structure

    with _own_dispatch(cls, flatten_for_dispatch, unflatten) if hasattr(cls, "_for_dispatch") else nullcontext():
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_paths, unflatten, flatten)
    return cls


@contextmanager
def _own_dispatch(cls: type, flatten: Any, unflatten: Any) -> Iterator[None]:
    """Registers `cls` with the fast path of `jit`, and keeps the public registration out of that private registry.

    So `jax.tree`, and the libraries that are built on it, never see this `flatten`. It does nothing on a JAX whose
    registries are not known.
    """
    internals: Any = tree_util
    registries, fast = getattr(internals, "_all_registries", ()), getattr(internals, "dispatch_registry", None)
    if fast not in registries or jax.__version_info__ >= (0, 13):
        yield
        return
    internals.dispatch_registry.register_node(cls, flatten, unflatten, None)
    internals._all_registries = tuple(each for each in registries if each is not fast)
    try:
        yield
    finally:
        internals._all_registries = registries


class Replaceable:
    """Adds `replace` to a dataclass."""

    def replace(self, **changes: Any) -> Self:
        """A copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its values cannot be read on the host."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def has_mesh() -> bool:
    """Whether this is under `jax.set_mesh`, where every call runs on that mesh."""
    return hasattr(jax.sharding, "get_abstract_mesh") and not jax.sharding.get_abstract_mesh().empty


def off_mesh(tree: T) -> T:
    """`tree` for code that runs on one device. A divided array goes to the host; a repeated one gives its local copy.

    Tracers stay, and so does an array that other processes hold parts of.
    """

    def free(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer) or not isinstance(getattr(leaf, "sharding", None), NamedSharding):
            return leaf
        if not leaf.is_fully_replicated:
            return np.asarray(leaf) if leaf.is_fully_addressable else leaf
        return leaf if has_mesh() else leaf.addressable_data(0)

    leaves, structure = jax.tree.flatten(tree)
    freed = list(map(free, leaves))
    return tree if all(map(operator.is_, freed, leaves)) else jax.tree.unflatten(structure, freed)


def select(condition: jax.Array, chosen: T, other: T) -> T:
    """`chosen` where the scalar `condition` holds, else `other`, leaf by leaf."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), chosen, other)
