"""Brings several models to one schema, one kind of output and one size of tree, or says why it cannot."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hessboost_jax._model.key_space import Keys, unite_keys
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import resized
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings import checks


def _labelled_if_imported(model: Model) -> list[int]:
    """An imported model without labels holds a frame's codes, which another's labels need not match."""
    return sorted(model.schema.labels) if model.schema.rules else []


_MUST_AGREE: dict[str, Callable[[Model], Any]] = {
    "number of features": lambda model: model.num_features,
    "categorical features": lambda model: list(model.schema.categorical),
    "columns of times": lambda model: dict(model.schema.times),
    "missing value": lambda model: model.schema.missing,
    "import rules, by which they read levels and zeros": lambda model: model.schema.rules,
    "imported columns with named levels": _labelled_if_imported,
    "shape of a row's margins": lambda model: model.head.shape(1)[1:],
    "link": lambda model: model.head.link,
    "sigmoid's slope": lambda model: model.head.slope,
    "link function": lambda model: model.head.function,
    "kind of leaf": lambda model: "vector leaves" if model.leaves.shape[3] > 1 else "one value a leaf",
}


def aligned(models: Sequence[Model], action: str) -> list[Model]:
    """The models with one schema and head, and the same room for leaves and levels. They predict as before.

    Each keeps its rounds and its own levels. What is not traced comes back on the host.
    """
    _check_list(models)
    for what, read in _MUST_AGREE.items():
        refuse_difference(action, what, dict(enumerate(map(read, models))))
    names = {number: model.feature_names for number, model in enumerate(models) if model.feature_names}
    for feature in range(models[0].num_features if len(set(names.values())) > 1 else 0):
        refuse_difference(action, f"name of column {feature}", {number: own[feature] for number, own in names.items()})
    named, head = next(iter(names.values()), None), _common_head([model.head for model in models])
    models = [model.replace(schema=dataclasses.replace(model.schema, names=named), head=head) for model in models]
    if len({model.schema for model in models}) > 1:
        models = _with_united_keys(models, action)
    leaves = max(model.leaves.shape[2] for model in models)
    levels = max(0 if model.levels is None else model.levels.shape[1] for model in models)
    return [resized(model, model.max_rounds, leaves, levels) for model in models]


def refuse_difference(action: str, what: str, values: dict[int, Any], advice: str = "") -> None:
    """Raises unless the values, by the number of their model, are all equal."""
    (first, wanted), *others = values.items()
    for number, value in others:
        if value != wanted:
            raise ValueError(
                f"Cannot {action} models that differ in the {what}: {wanted!r} in models[{first}], but {value!r} in "
                f"models[{number}].{advice}"
            )


def _check_list(models: Any) -> None:
    if not isinstance(models, list | tuple):
        raise TypeError(f"models must be a list or a tuple of models; got {type(models).__name__}.")
    if not models:
        raise ValueError("models must hold at least one model.")
    for number, model in enumerate(models):
        checks.instance(f"models[{number}]", model, Model)
        if model.leaves.ndim != 4:
            raise ValueError(
                f"models[{number}] is a stack of models with leading shape {model.leaves.shape[:-4]}. Use jax.vmap, "
                "or pass its members."
            )


def _common_head(heads: Sequence[OutputSpec]) -> OutputSpec:
    """Only the link decides predictions. Where the losses differ, no one's name would be true of all."""
    if len(set(heads)) == 1:
        return heads[0]
    return dataclasses.replace(heads[0], objective="custom", quantiles=(), distribution=OutputSpec.distribution)


def _with_united_keys(models: Sequence[Model], action: str) -> list[Model]:
    if is_traced([(model.trees, model.levels) for model in models]):
        raise TypeError(
            f"The models have different wide columns or named levels, which only the host can unite. Call {action} "
            "outside jit and vmap, or close over the models."
        )
    sides = [Keys.of_model(f"models[{number}]", model) for number, model in enumerate(models)]
    schema = unite_keys(sides)
    return [side.put_into(model, schema) for side, model in zip(sides, models, strict=True)]
