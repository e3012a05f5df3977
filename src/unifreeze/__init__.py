"""One line says what trains, in Haiku, Flax and Equinox."""

from unifreeze.autodiff.gradients import dense_arrays, grad, value_and_grad
from unifreeze.autodiff.precompute import precompute
from unifreeze.backends.protocol import Backend, Contents, Entry
from unifreeze.backends.registry import register_backend
from unifreeze.errors import (
    CheckpointError,
    MismatchError,
    MissingExtraError,
    SelectorError,
    SpecError,
    SpecSyntaxError,
    SpecWarning,
)
from unifreeze.importers.spec import Spec
from unifreeze.old_pickles import register_old_names
from unifreeze.planning.masks import labels, mask, paths
from unifreeze.planning.plan import Plan, plan
from unifreeze.planning.summary import summary
from unifreeze.porting.port import port
from unifreeze.train.carry import carry_state
from unifreeze.train.norms import hold_norms
from unifreeze.train.optimizer import optimizer
from unifreeze.train.partition import combine, partition, stop_gradient
from unifreeze.train.precision import cast_frozen
from unifreeze.train.sharding import state_shardings
from unifreeze.train.updates import apply_updates
from unifreeze.weights.checkpoint import restore, save
from unifreeze.weights.transfer import transfer

__all__ = [
    "Backend",
    "CheckpointError",
    "Contents",
    "Entry",
    "MismatchError",
    "MissingExtraError",
    "Plan",
    "SelectorError",
    "Spec",
    "SpecError",
    "SpecSyntaxError",
    "SpecWarning",
    "apply_updates",
    "carry_state",
    "cast_frozen",
    "combine",
    "dense_arrays",
    "grad",
    "hold_norms",
    "labels",
    "mask",
    "optimizer",
    "partition",
    "paths",
    "plan",
    "port",
    "precompute",
    "register_backend",
    "restore",
    "save",
    "state_shardings",
    "stop_gradient",
    "summary",
    "transfer",
    "value_and_grad",
]

register_old_names()
