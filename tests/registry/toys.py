"""Patches for the fake `vllm` of `conftest`."""

from importlib import import_module

from vllm_patches import Patch, Target


def add_one(original, *args):
    return original(*args) + 1


def wrap(attribute="double", module="vllm.first", **options):
    return Target(module, attribute, **{"wrap": add_one, **options})


def toy(*targets, name="toy", **options):
    return Patch(name=name, purpose="A toy.", targets=targets or [wrap()], **options)


def arm(registry, *patches):
    for patch in patches:
        registry.register(patch)
    return registry.apply_all()


def first():
    return import_module("vllm.first")


def second():
    return import_module("vllm.second")


def states(registry):
    return [record.state for record in registry.status()]


def reason(registry):
    return registry.status()[-1].reason
