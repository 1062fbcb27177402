"""Training in one call, from arrays, frames or sparse matrices."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._fit.callbacks import Callbacks
from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._fit.host_loop import start_compiling, train_in_chunks
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.run import History, Labels, Metrics, Schedules
from hessboost_jax._fit.valid_sets import ValidSets
from hessboost_jax._model.model import Model
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, Features, PathLike


class FitOptions(TypedDict, total=False):
    """The keywords that the overloads of `fit` share."""

    num_rounds: int
    weight: ArrayLike | None
    group: ArrayLike | None
    offset: ArrayLike | None
    categorical: Sequence[int | str] | None
    max_bins: int
    sample_size: int
    missing: float | None
    seed: int
    valid: ValidSets | None
    metrics: Metrics | None
    patience: int | None
    min_delta: float
    callbacks: Callbacks | None
    base_score: float | Sequence[float] | None
    schedule: Schedules | None
    model: Model | None
    checkpoint: PathLike | Checkpoint | None
    progress: bool | None


@overload
def fit(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hyper: Hyper | None = None,
    *,
    return_history: Literal[False] = False,
    **options: Unpack[FitOptions],
) -> Model: ...
@overload
def fit(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hyper: Hyper | None = None,
    *,
    return_history: Literal[True],
    **options: Unpack[FitOptions],
) -> tuple[Model, History]: ...
@overload
def fit(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hyper: Hyper | None = None,
    *,
    return_history: bool,
    **options: Unpack[FitOptions],
) -> Model | tuple[Model, History]: ...
def fit(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hyper: Hyper | None = None,
    *,
    num_rounds: int = 100,
    weight: ArrayLike | None = None,
    group: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    categorical: Sequence[int | str] | None = None,
    max_bins: int = 255,
    sample_size: int = SAMPLE_SIZE,
    missing: float | None = None,
    seed: int = 0,
    valid: ValidSets | None = None,
    metrics: Metrics | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    callbacks: Callbacks | None = None,
    base_score: float | Sequence[float] | None = None,
    schedule: Schedules | None = None,
    model: Model | None = None,
    checkpoint: PathLike | Checkpoint | None = None,
    progress: bool | None = None,
    return_history: bool = False,
) -> Model | tuple[Model, History]:
    """Trains a model. It gives the bits of `fit_bins`, `dataset`, `init` and `train` with the same seed.

    Args:
        X: [rows, features]: an array, a pandas, Polars or Arrow table, or a SciPy sparse matrix. NaN is missing.
        y: Labels, [rows] or [rows, outputs].
        config: The static settings. For "multiclass", `num_classes` is inferred.
        hyper: The traced settings.
        num_rounds: Rounds to add.
        weight: [rows].
        group: One query id per row.
        offset: A fixed part of each row's margin.
        categorical: The indices or names of the categorical columns; by default those of `model`. A frame's columns
            of text or categories are categorical in any case.
        max_bins: The most bins of a numeric feature.
        sample_size: Rows in the sample from which bins are chosen.
        missing: A value to read as missing, besides NaN; by default that of `model`.
        seed: For the bins, sampling and rounding.
        valid: `(X, y)`, a list of such pairs, or a dict of them by name. A third item gives a set's other per-row
            arrays, as in `(X, y, {"group": ids})`. One set is named "valid", and a list's are "valid_0", "valid_1"
            and so on.
        metrics: As in `train`, like `schedule` and `min_delta`. A function that JAX cannot trace, such as one of
            scikit-learn's, is given NumPy arrays on the host after each round.
        patience: Early stopping, as in `train`. The model of the best round is returned, even if patience did not run
            out.
        callbacks: Functions of a `Round`, called on the host for each round in turn. One that returns True stops the
            run after that round. An exception that one raises gets the attributes `model` and `history`, as
            `Interrupted` has them.
        base_score: The prediction before the first tree, as in XGBoost, in place of the best constant: a number, or one
            for each output. With the softmax or your own link it is the margin. A warm start keeps its model's.
        model: A model to continue training (a warm start).
        checkpoint: A folder, or a `Checkpoint`. The run is saved there as it goes, and the same call resumes it.
        progress: Whether to show a progress bar. By default a long run shows one in a terminal or a notebook.
        return_history: Whether to return the validation sets' scores too.

    Returns:
        The `Model`. With `return_history`, `(model, history)`, where `history[name][metric]` is a NumPy
        float32[num_rounds], with NaN after an early stop.

    Raises:
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the `model` and the `history` so far.

    Examples:
        >>> hb.fit(X, y, hyper=hb.Hyper(learning_rate=0.3), num_rounds=20)
        Model(objective='regression', features=3, outputs=1, rounds=20)
        >>> model, history = hb.fit(X[:150], y[:150], num_rounds=20, valid=(X[150:], y[150:]), return_history=True)
        >>> history["valid"]["rmse"].shape
        (20,)
    """
    return_history = checks.flag("return_history", return_history)
    run = prepare(
        X,
        y,
        config,
        hyper,
        num_rounds=num_rounds,
        weight=weight,
        group=group,
        offset=offset,
        categorical=categorical,
        max_bins=max_bins,
        sample_size=sample_size,
        missing=missing,
        seed=seed,
        valid=valid,
        metrics=metrics,
        patience=patience,
        min_delta=min_delta,
        callbacks=callbacks,
        base_score=base_score,
        schedule=schedule,
        model=model,
        checkpoint=checkpoint,
        progress=progress,
        meanwhile=start_compiling,
    )
    trained, history = train_in_chunks(run)
    return (trained, history) if return_history else trained
