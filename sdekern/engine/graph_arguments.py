"""Splits the arguments of a captured call into tensor buffers and everything that a graph freezes.

The arguments are pickled in memory, which reaches into any container or object. Tensors, and
objects that cannot be copied, are replaced by references. The pickled bytes then describe all other
values, such as numbers, lists and numpy arrays, by content rather than by identity.
"""

import io
import pickle
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_PROTOCOL = 4  # protocol 5 wraps array data in objects that cannot be told from handles
_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes)
_COPIED_TYPES = frozenset((*_PRIMITIVE_TYPES, tuple, list, dict))


class GraphArguments(pickle.Pickler):
    """Calls with equal `key` can replay one graph, after their `tensors` are copied to its buffers.

    A tensor that occurs twice is listed once, because the function may compare with `is`.
    """

    def __init__(self, arguments: tuple[object, ...], device: torch.device) -> None:
        file = io.BytesIO()
        super().__init__(file, _PROTOCOL)
        self._references: list[object] = []
        self._indices: dict[int, int] = {}
        self.dump(arguments)
        self._data = file.getvalue()
        self.key = (self._data, *(_get_key(value, device) for value in self._references))
        self.tensors = [value for value in self._references if isinstance(value, Tensor)]

    @property
    def user_objects(self) -> list[object]:
        """The functions, modules and other objects of the user that are passed by reference."""
        return [
            value
            for value in self._references
            if not (isinstance(value, Tensor) or _is_library_object(value))
        ]

    def rebuild(self, buffers: Sequence[Tensor]) -> tuple[object, ...]:
        """Returns a copy of the arguments, with `buffers` in place of `tensors`."""
        remaining = iter(buffers)
        references = [next(remaining) if isinstance(x, Tensor) else x for x in self._references]
        return _Unpickler(self._data, references).load()

    def persistent_id(self, value: object) -> int | None:
        if type(value) in _COPIED_TYPES or not _is_passed_by_reference(value):
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._references)
            self._references.append(value)
        return self._indices[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def persistent_load(self, index: int) -> object:
        return self._references[index]


def _is_passed_by_reference(value: object) -> bool:
    if isinstance(value, tuple):
        return False
    if isinstance(value, Tensor | torch.dtype | torch.device) or callable(value):
        return True
    if _is_library_object(value) or _is_identity_token(value):
        return True
    try:
        value.__reduce_ex__(_PROTOCOL)
    except (TypeError, RuntimeError, pickle.PicklingError):  # a lock, a file or another handle
        return True
    return False


def _is_library_object(value: object) -> bool:
    return (value if isinstance(value, type) else type(value)).__module__.startswith("sdekern.")


def _is_identity_token(value: object) -> bool:
    """Whether the object has only primitive attributes, and a copy would not compare equal."""
    if type(value) is object:
        return True
    attributes = getattr(value, "__dict__", None)
    return (
        attributes is not None
        and type(value).__eq__ is object.__eq__
        and not hasattr(type(value), "__slots__")
        and all(type(attribute) in _PRIMITIVE_TYPES for attribute in attributes.values())
    )


def _get_key(value: object, device: torch.device) -> Hashable:
    if isinstance(value, Tensor):
        if value.device == device:
            return value.shape, value.dtype
        if value.is_cpu:  # a graph freezes what it read on the host
            return value.shape, value.dtype, repr(value.tolist())
        raise ValueError(
            f"With graph=True, tensors must be on {device}, because a replay cannot read another "
            f"device; got a tensor on {value.device}."
        )
    attributes = tuple(getattr(value, "__dict__", {}).items()) if _is_identity_token(value) else ()
    try:
        hash(value)
    except TypeError:
        return id(value), attributes  # the graph keeps the object alive, so its id stays unique
    return type(value), value, attributes
