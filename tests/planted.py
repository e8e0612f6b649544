"""Backends that are right but for one planted fault, to show that the kit and the stress sweep bite."""

from contextlib import contextmanager
from unittest import mock

from edgeattn.plugin.reference import ReferenceBackend
from edgeattn.plugin.registry import registry
from edgeattn.plugin.simple import HostPool


@contextmanager
def planted(pool=HostPool, **attributes):
    """The reference with this pool class, as backend "planted"."""

    class Planted(ReferenceBackend):
        name = "planted"
        priority = None

        def pool(self, layout, allocator, target):
            return pool(self, layout, allocator)

    backend = Planted()
    vars(backend).update(attributes)
    with mock.patch.dict(registry().backends, planted=backend), mock.patch.dict(registry()._probed):
        yield backend
