"""A griffe extension that prepares the TypedDicts of keyword options for `unpack_typeddict`.

That extension reads each key's own docstring, and deletes the keys from a base class before a
subclass inherits them. Here the keys are described in the class docstring, where `help` shows them.
"""

from collections.abc import Iterator

import griffe

# These TypedDicts repeat the parameters of a constructor, which describes them.
DESCRIBING_CLASS_BY_NAME = {"LikelihoodSettings": "sdekern.Likelihood"}
DESCRIBING_SECTIONS = (griffe.DocstringSectionAttributes, griffe.DocstringSectionParameters)


class DescribeOptions(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        option_classes = list(filter(_is_typed_dict, _iterate_classes(pkg)))
        for cls in option_classes:
            _describe_keys(cls)
        for cls in option_classes:
            _copy_inherited_keys(cls)


def _iterate_classes(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from _iterate_classes(member)
        elif isinstance(member, griffe.Class):
            yield member


def _is_typed_dict(cls: griffe.Class) -> bool:
    return any(str(base) == "TypedDict" for owner in (cls, *cls.mro()) for base in owner.bases)


def _describe_keys(cls: griffe.Class) -> None:
    source = cls.modules_collection[DESCRIBING_CLASS_BY_NAME.get(cls.name, cls.path)]
    for section in source.docstring.parse("google") if source.docstring else ():
        for entry in section.value if isinstance(section, DESCRIBING_SECTIONS) else ():
            if key := cls.members.get(entry.name):
                key.docstring = griffe.Docstring(entry.description, parent=key)


def _copy_inherited_keys(cls: griffe.Class) -> None:
    for base in cls.mro():
        cls.members = base.members | cls.members
