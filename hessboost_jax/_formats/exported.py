"""Lets `jax.export` serialise a function whose arguments or results hold a model or a calibration.

An export records its arguments' pytree structure. A model's static fields go into it as they go into a model file.
"""

import io
from typing import Any

from jax import export

from hessboost_jax._formats import container, model_file
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._uncertainty.conformal import Calibration


def _serialise(static: Any) -> bytes:
    schema, head, averaged = static
    fields = model_file.header_fields(schema, head, averaged)
    return b"".join(container.pack(model_file.version_for(head), fields, model_file.table_arrays(schema)))


def _deserialise(data: bytes) -> Any:
    try:
        return model_file.read_static(*container.unpack(io.BytesIO(data), model_file.VERSION))
    except ValueError as error:
        raise ValueError(f"Cannot read the description of the model in this export: {error}") from None


def register() -> None:
    """The names are written into exports, so they stay even if the classes move."""
    export.register_pytree_node_serialization(
        Model, serialized_name="hessboost_jax.Model", serialize_auxdata=_serialise, deserialize_auxdata=_deserialise
    )
    export.register_pytree_node_serialization(
        Trees, serialized_name="hessboost_jax.Trees", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
    )
    export.register_pytree_node_serialization(
        Calibration,
        serialized_name="hessboost_jax.Calibration",
        serialize_auxdata=lambda static: static[0].encode(),
        deserialize_auxdata=lambda data: (bytes(data).decode(),),
    )
