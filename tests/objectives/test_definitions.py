"""What must hold of every entry in the table of built-in objectives."""

import dataclasses
import typing

import paths
import pytest

import hessboost_jax as hb
from hessboost_jax._formats.exchange import heads
from hessboost_jax._objectives.builtin import DEFINITIONS, ObjectiveName
from hessboost_jax._objectives.links import LINKS
from hessboost_jax._objectives.metrics import normalise_metrics


def test_the_type_lists_the_table():
    assert typing.get_args(ObjectiveName) == tuple(DEFINITIONS)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_no_name_of_a_peer_has_two_meanings(library):
    peers = [getattr(definition, library) for definition in DEFINITIONS.values()]
    in_params = [name for peer in peers for name in f"{peer.names} {peer.nearest_to}".split()]
    in_files = [name for peer in peers for name in peer.file_names]
    assert len(set(in_params)) == len(in_params) and len(set(in_files)) == len(in_files)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_definition_is_whole(name):
    definition = DEFINITIONS[name]
    fields = {field.name for kind in (hb.Config, hb.Hyper) for field in dataclasses.fields(kind)}
    assert {*definition.settings, definition.parameter} - {""} <= fields and definition.link in LINKS
    config = hb.Config(objective=name, num_classes=3 if "num_classes" in definition.settings else None)
    resolved = definition.resolve(config, (5, 2) if definition.survival else (5,))
    assert normalise_metrics(resolved.metric) == (resolved.metric,)
    assert definition.quantile_leaves == (resolved.leaf_quantiles is not None)
    assert f"\n| `{name}` |" in (paths.ROOT / "docs/objectives.md").read_text()

    head = resolved.head
    if definition.kind == "distribution":
        for export in (heads.to_lightgbm, lambda head: heads.to_xgboost(head, None)):
            with pytest.raises(ValueError, match=f"predicts a {name} distribution"):
                export(head)
        return
    from_lightgbm = heads.from_lightgbm(heads.to_lightgbm(head), head.outputs, head.quantiles)
    from_xgboost = heads.from_xgboost(heads.to_xgboost(head, None)["name"], head.outputs, head.quantiles, (3, 2, 0))
    for peer, back in ((definition.lightgbm, from_lightgbm), (definition.xgboost, from_xgboost)):
        assert back == head if peer.file_names else back.link == head.link
