"""Keeps importable the class paths that pickles of earlier releases name. A class that moves gets a line here."""

import sys
import types

from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._fit.cv_result import CrossValidation
from hessboost_jax._model.merge import Lookup
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._objectives.links import OutputSpec

_OLD_PATHS = {
    "_boosting.checkpoint.Checkpoint": Checkpoint,
    "_objectives.links.Head": OutputSpec,
    "_sweeps.result.CrossValidation": CrossValidation,
    "_trees.merge.Lookup": Lookup,
    "_trees.model.Model": Model,
    "_trees.model.Trees": Trees,
}


def register() -> None:
    """Pickle imports a class's module and reads the name from it, so a module that is gone needs only a stand-in.

    So does its package: the import that pickle has under way when this runs looks that up next.
    """
    for path, cls in _OLD_PATHS.items():
        module, _, name = f"{__package__}.{path}".rpartition(".")
        package = module.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, cls)
