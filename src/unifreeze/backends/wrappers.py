"""Wrappers with which other libraries mark a part of a model as fixed."""

import sys

from unifreeze.backends.protocol import Contents, Entry, read_children

_MARKING_AS_FIXED = (("paramax", "NonTrainable"),)


def fixing_types() -> tuple[type, ...]:
    """The wrappers' classes, for the libraries that are imported now."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in _MARKING_AS_FIXED)
    return tuple(cls for cls in found if cls is not None)


def read_wrapper(wrapper: object) -> Contents:
    """Open a wrapper so that it vanishes from paths."""
    fields = read_children(wrapper)
    if len(fields.entries) != 1:
        return fields
    return Contents([Entry((), fields.entries[0].value)], fields.rebuild)
