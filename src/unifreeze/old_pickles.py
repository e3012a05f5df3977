"""The modules and names under which release 0.1 pickled its classes.

A pickle names the module of each class in it. Those modules are put into `sys.modules` alone, and
not onto the package, where `unifreeze.plan`, `grad` and `port` are functions.
"""

import sys
from types import ModuleType

from unifreeze.autodiff.differentiate import WithoutArrays
from unifreeze.autodiff.precompute import Signature, TrunkOutput
from unifreeze.backends.walk import Structure
from unifreeze.importers.spec import Spec
from unifreeze.regions.region import Region
from unifreeze.weights.report import TransferReport

_OLD_NAMES = {
    "backends.walk": {"Shell": Structure},
    "grad": {},
    "grad.flat": {"Hollow": WithoutArrays},
    "grad.precompute": {"Stored": TrunkOutput, "_Signature": Signature},
    "plan": {},
    "plan.region": {"Region": Region},
    "port": {},
    "port.spec": {"Spec": Spec},
    "weights.report": {"Report": TransferReport},
}


def register_old_names() -> None:
    for suffix, classes in _OLD_NAMES.items():
        name = f"unifreeze.{suffix}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)
