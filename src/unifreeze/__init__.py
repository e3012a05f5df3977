"""One line says what trains, in Haiku, Flax, Equinox and PyTorch."""

from unifreeze.autodiff.gradients import dense_arrays, grad, value_and_grad
from unifreeze.autodiff.on_parts import on_parts
from unifreeze.autodiff.precompute import precompute
from unifreeze.backends.protocol import Backend, Contents, Entry, ForeignArray, NormLayers
from unifreeze.backends.registry import register_backend
from unifreeze.diagnosis.diagnose import Diagnosis, diagnose
from unifreeze.diagnosis.diff import DiffReport, diff
from unifreeze.diagnosis.group_norms import norms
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
from unifreeze.importers.torch_recipe import from_torch, param_groups
from unifreeze.old_pickles import register_old_names
from unifreeze.planning.masks import labels, mask, paths
from unifreeze.planning.plan import Plan, SpecLike, plan
from unifreeze.planning.summary import Summary, summary
from unifreeze.porting.infer_rename import infer_rename
from unifreeze.porting.port import port
from unifreeze.train.carry import CarryReport, carry_state
from unifreeze.train.norms import hold_norms
from unifreeze.train.optimizer import optimizer
from unifreeze.train.partition import combine, partition, stop_gradient
from unifreeze.train.precision import cast_frozen
from unifreeze.train.reset import reset_group
from unifreeze.train.sharding import state_shardings
from unifreeze.train.updates import apply_updates
from unifreeze.view.leaf import EntryInfo, Statistic
from unifreeze.weights.export import export
from unifreeze.weights.peft.export import export_peft
from unifreeze.weights.peft.importing import import_peft
from unifreeze.weights.report import TransferReport
from unifreeze.weights.restore import restore
from unifreeze.weights.save import save
from unifreeze.weights.transfer import transfer

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "CarryReport",
    "CheckpointError",
    "Contents",
    "Diagnosis",
    "DiffReport",
    "Entry",
    "EntryInfo",
    "ForeignArray",
    "MismatchError",
    "MissingExtraError",
    "NormLayers",
    "Plan",
    "SelectorError",
    "Spec",
    "SpecError",
    "SpecLike",
    "SpecSyntaxError",
    "SpecWarning",
    "Statistic",
    "Summary",
    "TransferReport",
    "apply_updates",
    "carry_state",
    "cast_frozen",
    "combine",
    "dense_arrays",
    "diagnose",
    "diff",
    "export",
    "export_peft",
    "from_torch",
    "grad",
    "hold_norms",
    "import_peft",
    "infer_rename",
    "labels",
    "mask",
    "norms",
    "on_parts",
    "optimizer",
    "param_groups",
    "partition",
    "paths",
    "plan",
    "port",
    "precompute",
    "register_backend",
    "reset_group",
    "restore",
    "save",
    "state_shardings",
    "stop_gradient",
    "summary",
    "transfer",
    "value_and_grad",
]

register_old_names()
