"""Plots, with Matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hessboost_jax._explain.conditions import feature_names
from hessboost_jax._explain.dependence import partial_dependence
from hessboost_jax._explain.grids import feature_numbers
from hessboost_jax._explain.table import describe_trees
from hessboost_jax._extras import require
from hessboost_jax._model.importance import feature_importance
from hessboost_jax._model.model import Model, rounds_on_host
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike, Features, ImportanceKind

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Matplotlib would read `$` and `\\` in a name as mathematics."""
_LONGEST_LINE = 40
_MOST_BOXES = 2000
_MOST_INCHES = 100
_VALUES_SHOWN = 4
_FONT_SIZE = 9


def _axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    if ax is not None:
        return ax
    size = np.minimum([width, height], _MOST_INCHES)
    return require("matplotlib.pyplot", "plots").subplots(figsize=size, layout="constrained")[1]


def _line(text: Any) -> str:
    """`text` as one short line, with escapes for characters that do not print. A long one loses its middle."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE - 13]}…{text[-12:]}"


def plot_importance(
    model: Model, *, kind: ImportanceKind = "gain", max_features: int | None = 20, ax: "Axes | None" = None
) -> "Axes":
    """Bars of `feature_importance`, the largest on top.

    Args:
        model: A trained model.
        kind: As for `feature_importance`.
        max_features: The most bars; None shows all.
        ax: Matplotlib axes, in place of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> ax = hb.plot_importance(model, max_features=2)
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['x1', 'x0']
    """
    rounds_on_host(model, "plot_importance")
    most = None if max_features is None else checks.whole("max_features", max_features, 1)
    totals, names = np.asarray(feature_importance(model, kind=kind), np.float64), feature_names(model.schema)
    shown = np.argsort(-totals, kind="stable")[:most][::-1]
    ax = _axes(ax, 7, 1.2 + len(shown) / 4)
    bars = ax.barh(range(len(shown)), totals[shown])
    ax.bar_label(bars, fmt="{:,.0f}" if kind == "count" else "{:.4g}", padding=3)
    ax.set_yticks(range(len(shown)), [_line(names[feature]) for feature in shown], **_LITERAL)
    ax.set_xlabel("Splits" if kind == "count" else "Total gain")
    ax.margins(x=0.15, y=0.02)
    return ax


def plot_history(
    history: Mapping[str, Mapping[str, ArrayLike]], *, metric: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """One metric by round, with a line for each data set.

    Args:
        history: From `fit` or `train`, or an estimator's `evals_result_`.
        metric: By default the first.
        ax: Matplotlib axes, in place of a new figure.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> hb.plot_history({"valid": {"l2": [4.0, 2.5, 2.0]}}).get_ylabel()
        'l2'
    """
    if not isinstance(history, Mapping) or not all(isinstance(curves, Mapping) for curves in history.values()):
        raise TypeError("history must hold history[name][metric], as fit(..., return_history=True) gives it.")
    metrics = tuple(dict.fromkeys(name for curves in history.values() for name in curves))
    if not metrics:
        raise ValueError("history is empty. Train with a validation set.")
    metric = metrics[0] if metric is None else checks.choice("metric", metric, metrics)
    curves = {name: np.asarray(each[metric], np.float64) for name, each in history.items() if metric in each}
    if any(curve.ndim != 1 for curve in curves.values()):
        raise ValueError("history is of several runs. Take one: jax.tree.map(lambda curves: curves[i], history).")
    ax = _axes(ax, 6.4, 4)
    lines = [
        ax.plot(np.arange(1, len(curve) + 1), curve, marker="o" if len(curve) == 1 else None)[0]
        for curve in curves.values()
    ]
    # The texts are set afterwards, as a legend may drop a label that starts with an underscore.
    for text, name in zip(ax.legend(lines, [" "] * len(lines)).get_texts(), curves, strict=True):
        text.set(text=_line(name), **_LITERAL)
    ax.set_xlabel("Rounds")
    ax.set_ylabel(_line(metric), **_LITERAL)
    ax.locator_params("x", integer=True)
    return ax


def plot_partial_dependence(
    model: Model,
    X: Features,
    features: int | str | Sequence[int | str],
    *,
    output: int | None = None,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """`partial_dependence` as a line for each output; as dots for a categorical feature; or as a map for a pair.

    Args:
        model: A trained model.
        X: As for `partial_dependence`.
        features: One feature or two.
        output: The one output to draw. A map of a model with several needs it.
        ax: Matplotlib axes, in place of a new figure.
        **options: For `partial_dependence`.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> hb.plot_partial_dependence(model, X, 0).get_xlabel()
        'x0'
    """
    rounds_on_host(model, "plot_partial_dependence")
    numbers = feature_numbers(model.schema, features)
    if len(numbers) > 2:
        raise ValueError(f"A plot takes one feature or two; got {len(numbers)}.")
    if len(numbers) == 2 and output is None and model.num_outputs > 1:
        raise ValueError(f"A map shows one of the model's {model.num_outputs} outputs. Set output.")
    grid, average = partial_dependence(model, X, features, **options)
    grid = grid if isinstance(grid, list) else [grid]
    average = average.reshape(*map(len, grid), -1)
    shown = range(average.shape[-1]) if output is None else [checks.whole("output", output, 0, average.shape[-1] - 1)]
    ax, places = _axes(ax, 6.4, 4), []
    for number, (axis, feature, values) in enumerate(zip((ax.xaxis, ax.yaxis), numbers, grid, strict=False)):
        name = _line(feature_names(model.schema)[feature])
        if values.dtype.kind == "m":
            name, values = f"{name}, seconds", values / np.timedelta64(1, "s")
        axis.set_label_text(name, **_LITERAL)
        # A missing or infinite value has no place on a scale, so a grid with one is drawn as levels are.
        if feature in model.schema.categorical or not np.isfinite(values).all():
            labels = ["missing" if each is None or each != each else _line(each) for each in values]
            is_crowded = axis is ax.xaxis and len(labels) * max(map(len, labels)) > _LONGEST_LINE
            axis.set_ticks(range(len(values)), labels, rotation=90 * is_crowded, **_LITERAL)
            places.append((np.arange(len(values)), "o"))
        else:
            values, order = np.unique(values, return_index=True)
            average = average.take(order, number)
            places.append((values, "-" if len(values) > 1 else "o"))
    label = "Mean margin" if options.get("raw") else "Mean prediction"
    if len(places) == 2:
        mesh = ax.pcolormesh(places[0][0], places[1][0], average[..., shown[0]].T, shading="nearest")
        ax.figure.colorbar(mesh, ax=ax, label=label)
        return ax
    for each in shown:
        ax.plot(places[0][0], average[:, each], places[0][1], label=f"Output {each}")
    if len(shown) > 1:
        ax.legend()
    ax.set_ylabel(label)
    return ax


def plot_tree(model: Model, tree: int = 0, *, max_depth: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """One tree, with its root on the left. A row that meets a condition takes the upper branch.

    Args:
        model: A trained model.
        tree: Its number, as in `tree_table`.
        max_depth: Draw only the nodes down to this depth.
        ax: Matplotlib axes. A new figure is sized to fit the tree.

    Returns:
        The Matplotlib axes.

    Examples:
        >>> ax = hb.plot_tree(model, 0, max_depth=1)
        >>> [text.get_text().split()[0] for text in ax.texts if "200 rows" in text.get_text()]
        ['x0']
    """
    count = rounds_on_host(model, "plot_tree") * model.leaves.shape[1]
    if not count:
        raise ValueError("model has no trees.")
    tree = checks.whole("tree", tree, 0, count - 1)
    table = describe_trees(model, range(tree, tree + 1))
    depth = table["depth"]
    last = depth.max() if max_depth is None else min(depth.max(), checks.whole("max_depth", max_depth, 1))
    if (boxes := np.sum(depth <= last)) > _MOST_BOXES:
        raise ValueError(f"The tree has {boxes:,} nodes, and a plot takes {_MOST_BOXES:,}. Set max_depth.")
    is_end = (table["leaf"] >= 0) | (depth == last)
    places = _places(table, is_end)
    labels = {node: _box_lines(table, node, is_end[node]) for node in places}
    # In characters: each depth is as wide as its longest line, and a gap holds the branches' words.
    widths = np.zeros(last + 1)
    np.maximum.at(widths, depth[list(labels)], [max(map(len, lines)) + 16 for lines in labels.values()])
    starts, height = np.cumsum(widths) - widths, max(places.values()) + 1
    ax = _axes(ax, widths.sum() * _FONT_SIZE * 0.62 / 72, 0.3 + 0.55 * height)
    for node, place in places.items():
        x, colour = starts[depth[node]], "#dbe9f6" if table["leaf"][node] < 0 else "#e3f1dc"
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "0.5"}
        ax.text(x, place, "\n".join(labels[node]), va="center", size=_FONT_SIZE, color="black", bbox=box, **_LITERAL)
        for side, word in () if is_end[node] else (("left", "yes"), ("right", "no")):
            end, y = starts[depth[node] + 1], places[table[side][node]]
            ax.plot([x, end - 13, end - 13, end], [place, place, y, y], color="0.5", linewidth=1)
            word += ", missing" * (table["missing_left"][node] == (side == "left"))
            ax.text(end - 12.5, y, word, va="bottom", size=_FONT_SIZE - 1)
    ax.set(xlim=(-1, widths.sum() - 12), ylim=(height - 0.5, -0.5))
    ax.set_axis_off()
    return ax


def _places(table: dict[str, Any], is_end: np.ndarray) -> dict[int, float]:
    """The height of each node that is drawn. The ends take a line each, and a split is midway between its sides."""
    waiting, splits = [0], []
    places: dict[int, float] = {}
    while waiting:
        if is_end[node := waiting.pop()]:
            places[node] = len(places)
        else:
            splits.append(node)
            waiting += [table["right"][node], table["left"][node]]
    for node in reversed(splits):
        places[node] = (places[table["left"][node]] + places[table["right"][node]]) / 2
    return places


def _box_lines(table: dict[str, Any], node: int, is_end: bool) -> list[str]:
    size = f"{table['rows'][node]:,} rows" if table["rows"][0] else f"Hessian {table['hessian'][node]:.4g}"
    if table["leaf"][node] < 0:
        test = f"{_line(table['feature_name'][node])} {_line(table['condition'][node])}"
        return [test, f"{size}, …" if is_end else size]
    values = [f"{field[node]:.4g}" for name, field in table.items() if name.startswith("value")]
    shown = ", ".join(values[:_VALUES_SHOWN] + ["…"] * (len(values) > _VALUES_SHOWN))
    return [f"leaf {table['leaf'][node]}: {shown}", size]
