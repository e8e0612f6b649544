"""A file for each family of models. Each has a `MODEL_TYPES`, by the `model_type` of config.json."""

import functools
import importlib
import pkgutil

from edgeattn_models.family import Family, Multimodal


@functools.cache
def model_types() -> dict[str, Family | Multimodal]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {name: family for module in modules for name, family in module.MODEL_TYPES.items()}
