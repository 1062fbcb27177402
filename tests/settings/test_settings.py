"""Config, Hyper and Objective: what they accept, what they refuse, and what compiles again."""

import ast
import dataclasses
import inspect
import itertools
import pickle
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hessboost_jax import Config, Hyper, Objective, grid
from hessboost_jax._settings.hyper import RANGES, on_device, ranges_of
from pallas_kernels.runtime.backends import BACKENDS


def loss(margin, label, _):
    return (margin - label) ** 2


@pytest.mark.parametrize(
    ("settings", "leaves"),
    [
        ({}, 31),
        ({"max_depth": 3}, 8),
        ({"max_depth": 8}, 31),
        ({"max_depth": 1000, "max_leaves": 500}, 500),
        ({"growth": "depthwise"}, 31),
        ({"growth": "depthwise", "max_depth": 8}, 256),
        ({"growth": "depthwise", "max_depth": 20, "max_leaves": 100}, 100),
    ],
)
def test_the_size_of_a_tree(settings, leaves):
    assert Config(**settings).leaf_limit == leaves


@pytest.mark.core
def test_equal_settings_share_a_compiled_program():
    traces = []

    @jax.jit
    def step(config, hyper):
        traces.append(config)
        return hyper.learning_rate

    config = Config(max_leaves=7, monotone_constraints=[1, 0], interaction_constraints=[[1, 0]])
    alike = Config(max_leaves=np.int64(7), monotone_constraints=np.array([1, 0]), interaction_constraints=({0, 1},))
    for rate in (0.5, 1, np.float32(0.25), np.array(2), jnp.float32(3)):
        assert step(alike, Hyper(learning_rate=rate, min_child_samples=5.0)) == step(config, Hyper(learning_rate=rate))
    assert len(traces) == 1
    step(config.replace(max_leaves=8), Hyper())
    assert len(traces) == 2


def test_settings_are_frozen_and_replace_checks_again():
    for settings, name in ((Config(), "max_leaves"), (Hyper(), "subsample")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(settings, name, 1)
        with pytest.raises(ValueError, match=name):
            settings.replace(**{name: 0})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"objective": "binnary"}, ValueError, "objective must be one of .* Did you mean 'binary'"),
        ({"objective": loss}, TypeError, r"Objective\(loss\)"),
        ({"growth": "leaf-wise"}, ValueError, "Did you mean 'leafwise'"),
        ({"precision": 32}, ValueError, "precision must be one of int32, exact, packed"),
        ({"backend": "cuda"}, ValueError, "backend must be one of auto"),
        ({"max_leaves": 1}, ValueError, "max_leaves must be from 2 to 65,536"),
        ({"max_leaves": 31.5}, TypeError, "max_leaves must be an integer"),
        ({"max_depth": -1}, ValueError, "max_depth must be from 1"),
        ({"max_depth": True}, TypeError, "max_depth must be an integer"),
        ({"max_cat_threshold": None}, TypeError, "max_cat_threshold must be an integer"),
        ({"vector_leaves": "no"}, TypeError, "vector_leaves must be True or False"),
        ({"objective": "multiclass", "num_classes": 1}, ValueError, "num_classes must be from 2"),
        ({"objective": "binary", "sigmoid": 0}, ValueError, "sigmoid must lie strictly between"),
        ({"objective": "binary", "sigmoid": 1e39}, ValueError, "sigmoid must be finite in float32"),
        ({"objective": "quantile", "quantiles": [0.5, 1]}, ValueError, "quantiles must lie strictly between 0 and 1"),
        ({"objective": "quantile", "quantiles": np.nan}, ValueError, "quantiles must lie"),
        ({"objective": "quantile", "quantiles": []}, ValueError, "quantiles is empty"),
        ({"objective": "lambdarank", "label_gain": [-1, 0]}, ValueError, "label_gain must not be negative"),
        ({"objective": "lambdarank", "label_gain": {0, 1, 8}}, TypeError, "label_gain must be a list or a tuple"),
        ({"monotone_constraints": [2]}, ValueError, "monotone_constraints must be from -1 to 1"),
        ({"monotone_constraints": {"age": 1}}, TypeError, "monotone_constraints must be a list or a tuple"),
        ({"monotone_constraints": {-1, 1}}, TypeError, "monotone_constraints must be a list or a tuple"),
        ({"interaction_constraints": [0, 1]}, TypeError, "each set of interaction_constraints"),
        ({"interaction_constraints": [[-1]]}, ValueError, "interaction_constraints must be at least 0"),
        ({"precision": "packed", "packed_levels": 5}, ValueError, "packed_levels must be even"),
        ({"learning_rate": 0.1}, TypeError, "learning_rate"),
    ],
)
def test_a_bad_config_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        Config(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "binary", "num_classes": 2},
        {"objective": "regression_l1", "quantiles": 0.5},
        {"objective": "cross_entropy", "sigmoid": 2},
        {"objective": "binary", "label_gain": [0, 1]},
        {"precision": "exact", "packed_levels": 4},
        {"growth": "depthwise", "max_depth": 17},
        {"boosting": "rf", "sampling": "goss"},
        {"vector_leaves": True, "monotone_constraints": [0, 1]},
        {"precision": "packed", "objective": "quantile", "renew_leaves": False},
    ],
    ids=",".join,
)
def test_a_conflict_names_both_settings(settings):
    with pytest.raises(ValueError) as caught:
        Config(**settings)
    assert all(name in str(caught.value) for name in list(settings)[-2:])


def test_a_static_setting_cannot_be_traced():
    with pytest.raises(TypeError, match="max_leaves is static"):
        jax.vmap(lambda leaves: Config(max_leaves=leaves))(np.array([7, 15]))


def test_the_leaves_of_a_hyper_are_floats_and_its_counts_read_as_integers():
    for hyper in (Hyper(max_drop=7), grid(Hyper(), max_drop=[7, 7]), jax.jit(lambda n: Hyper(max_drop=n))(7)):
        assert {np.asarray(leaf).dtype.kind for leaf in jax.tree.leaves(hyper)} == {"f"}
        assert np.asarray(hyper.max_drop).dtype.kind == "i" and np.all(hyper.max_drop == 7)
    assert type(Hyper().max_drop) is int
    axes = jax.tree.map(lambda _: 0, Hyper())
    assert jax.vmap(lambda hyper: hyper.max_drop, (axes,))(grid(Hyper(), max_drop=[1, 2])).tolist() == [1, 2]
    assert not jax.jit(lambda n: on_device(Hyper(max_drop=n).replace(reg_alpha=1))[1])(np.nan)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older JAX is sent the numbers")
def test_a_jitted_function_is_sent_no_number_twice():
    read = jax.jit(lambda hyper: on_device(hyper)[0].learning_rate)
    read(Hyper())
    with jax.transfer_guard_host_to_device("disallow"):
        read(Hyper(learning_rate=0.25))
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        found = read(Hyper(learning_rate=0.25))
    assert found == 0.25
    assert {type(leaf) for leaf in jax.tree.leaves(Hyper())} == {float}  # So Equinox keeps them from an optimiser.


def test_hypers_can_be_donated():
    add = jax.jit(lambda *pair: [jax.tree.map(jnp.add, *pair), pair[1]], donate_argnums=(0, 1))
    hyper = Hyper(learning_rate=0.25)
    for other in (hyper, Hyper(), hyper, Hyper()):
        total = add(hyper, other)[0]
        assert total.learning_rate == np.float32(0.25 + other.learning_rate) and total.max_drop == 100


def test_every_field_of_hyper_is_checked():
    for name in {field.name for field in dataclasses.fields(Hyper)} - {"loss_params"}:
        for value in (-1, np.nan, np.inf, 1e39, [getattr(Hyper, name) or 1, -1]):
            with pytest.raises(ValueError, match=f"{name} must be"):
                Hyper(**{name: value})
        for value in ("1", True) if name == "path_smooth" else ("1", None, True):
            with pytest.raises(TypeError, match=f"{name} must be a number"):
                Hyper(**{name: value})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"subsample": 0}, ValueError, "subsample must be above 0 and at most 1; got 0"),
        ({"subsample": 1e-40}, ValueError, "subsample must be above 0"),
        ({"colsample_bytree": 1.01}, ValueError, "at most 1"),
        ({"tweedie_variance_power": 2.5}, ValueError, "at least 1 and at most 2"),
        ({"subsample_freq": 0}, ValueError, "at least 1"),
        ({"min_child_samples": 0.5}, ValueError, "whole number"),
        ({"learning_rate": lambda step: 0.1}, TypeError, "schedule="),
        ({"eta": 0.1}, TypeError, "eta"),
    ],
)
def test_a_bad_hyper_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        Hyper(**settings)


@pytest.mark.core
def test_traced_values_out_of_range_are_flagged_for_their_member_alone():
    shares, counts = np.float32([0.5, 1, 0, 1.5, np.nan, 1]), np.float32([2.9, 0, 1, 1, 1, -1])
    sweep = jax.jit(jax.vmap(lambda share, count: on_device(Hyper(subsample=share, min_child_samples=count))))
    hyper, in_range = sweep(shares, counts)
    np.testing.assert_array_equal(in_range, [True, True, False, False, False, False])
    np.testing.assert_array_equal(np.asarray(hyper.min_child_samples)[:2], [2, 0])
    assert all(
        getattr(hyper, name).dtype == (np.int32 if RANGES[name].whole else np.float32) for name in ranges_of(hyper)
    )


def test_a_sweep_needs_vmap():
    with pytest.raises(ValueError, match=r"hyper.learning_rate has shape \(2,\).*jax.vmap"):
        on_device(Hyper(learning_rate=[0.1, 0.2]))


def test_settings_show_only_what_was_changed():
    assert repr(Hyper(subsample=0.5, reg_lambda=1)) == "Hyper(subsample=0.5)"
    assert repr(Config(objective="binary", max_depth=3, sigmoid=1)) == "Config(objective='binary', max_depth=3)"


def test_objectives_compare_by_their_parts():
    first, second = (Config(objective=Objective(loss, outputs=2, start=start)) for start in (1, np.ones(2)))
    assert first == second and hash(first) == hash(second)
    assert first != Config(objective=Objective(lambda *row: loss(*row), outputs=2, start=1))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"loss": None}, TypeError, "needs loss"),
        ({"loss": "l2"}, TypeError, "loss must be a function"),
        ({"link": "sigmoid"}, TypeError, "link must be a function"),
        ({"outputs": 0}, ValueError, "outputs must be at least 1"),
        ({"outputs": 2, "start": [1, 2, 3]}, ValueError, "start has 3 values for 2 outputs"),
        ({"start": np.inf}, ValueError, "start must"),
        ({"start": 1e39}, ValueError, "start must"),
        ({"start": "mean"}, TypeError, "start must be a number"),
        ({"min_hessian": 0}, ValueError, "min_hessian must"),
    ],
)
def test_a_bad_objective_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        Objective(**{"loss": loss} | settings)


@pytest.mark.parametrize("kind", [Config, Hyper])
def test_every_field_is_described(kind):
    """The manual has no other description than the docstring under each field."""
    described = [
        field.target.id
        for field, text in itertools.pairwise(ast.parse(inspect.getsource(kind)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and text.value.value.endswith(".")
    ]
    assert described == [field.name for field in dataclasses.fields(kind)]


def test_the_type_of_backend_lists_the_backends():
    assert typing.get_args(typing.get_type_hints(Config)["backend"]) == BACKENDS


def test_a_pickled_stack_that_lacks_a_newer_field_gets_it_for_each_member():
    old = grid(Hyper(), learning_rate=[0.1, 0.2])
    del vars(old)["aft_loss_distribution_scale"]
    scales = jax.vmap(lambda hyper: on_device(hyper)[0].aft_loss_distribution_scale)(pickle.loads(pickle.dumps(old)))
    np.testing.assert_array_equal(scales, [1, 1])
