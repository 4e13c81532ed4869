"""Replaces a pipeline's schedulers with their fused subclasses, and back."""

from copy import deepcopy
from typing import Any, NamedTuple

import diffusers

from ..schedulers.base import FUSED_CLASS_BY_BASE, FusedScheduler
from .call import Pipeline
from .plan_scheduler import PlanScheduler
from .schedule import Scheduler


class SchedulerAttribute(NamedTuple):
    owner: Pipeline
    name: str

    def get_scheduler(self) -> Scheduler:
        return getattr(self.owner, self.name)

    def set_scheduler(self, scheduler: Scheduler) -> None:
        setattr(self.owner, self.name, scheduler)


def find_scheduler_attributes(pipe: Pipeline) -> list[SchedulerAttribute]:
    """Each attribute that holds a scheduler, in `pipe` and in the pipelines inside it."""
    attributes = []
    owners = [pipe]
    for owner in owners:
        for name, component in getattr(owner, "__dict__", {}).items():
            if isinstance(component, diffusers.SchedulerMixin):
                attributes.append(SchedulerAttribute(owner, name))
            items = component.values() if isinstance(component, dict) else component
            for item in items if isinstance(component, dict | list | tuple) else [component]:
                if isinstance(item, diffusers.DiffusionPipeline) and item not in owners:
                    owners.append(item)
    if not attributes:
        raise TypeError(
            f"Expected a pipeline that holds a scheduler as pipe, got {type(pipe).__name__}."
        )
    return attributes


def fuse_schedulers(pipe: Pipeline, kernel_noise: bool) -> None:
    attributes = find_scheduler_attributes(pipe)
    # Those under other names, such as an upscaler's low_res_scheduler, may never take a step.
    main = [attribute for attribute in attributes if attribute.name == "scheduler"] or attributes
    classes = {type(attribute.get_scheduler()) for attribute in main}
    # By exact type: a subclass of a diffusers scheduler may have a step of its own.
    if not any(
        cls in FUSED_CLASS_BY_BASE or issubclass(cls, FusedScheduler | PlanScheduler)
        for cls in classes
    ):
        raise ValueError(
            f"There is no fused form of {', '.join(sorted(cls.__name__ for cls in classes))}, so "
            "the pipeline is unchanged. Keep its scheduler: another may not suit the network."
        )
    _replace_classes(attributes, FUSED_CLASS_BY_BASE)
    for attribute in attributes:
        if isinstance(scheduler := attribute.get_scheduler(), FusedScheduler):
            scheduler.kernel_noise = kernel_noise


def unfuse_schedulers(pipe: Pipeline) -> None:
    base_classes = {fused: base for base, fused in FUSED_CLASS_BY_BASE.items()}
    _replace_classes(find_scheduler_attributes(pipe), base_classes)


def _replace_classes(attributes: list[SchedulerAttribute], classes: dict[type, type]) -> None:
    """A scheduler that several attributes shared is still shared afterwards."""
    schedulers = [attribute.get_scheduler() for attribute in attributes]
    distinct = {id(old): old for old in schedulers if type(old) in classes}
    converted = {key: _convert(old, classes[type(old)]) for key, old in distinct.items()}
    for attribute, old in zip(attributes, schedulers, strict=True):
        if id(old) in converted:
            attribute.set_scheduler(converted[id(old)])


def _convert(old: Scheduler, new_class: type) -> Scheduler:
    """Copies the attributes, since `from_config` would lose edits such as `set_shift`."""
    new: Any = object.__new__(new_class)
    # A method wrapped on the instance goes on calling the old object, so both must see one state.
    is_wrapped = any(map(callable, vars(old).values()))
    new.__dict__ = vars(old) if is_wrapped else deepcopy(vars(old))
    for name in ("_host_tables", "kernel_noise"):
        vars(new).pop(name, None)
    # A saved pipeline records this, and so loads without sdekern.
    new.__module__ = "diffusers"
    return new
