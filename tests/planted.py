"""Backends that are right but for one planted fault, to show that the kit and the stress sweep bite."""

from contextlib import contextmanager
from dataclasses import replace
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


@contextmanager
def miscompiling(rewrite=lambda ops, outputs: ops, wrap=lambda executable: executable):
    """Backend "cpu" compiles other ops than it is given, or its executable is wrapped."""
    backend = registry().backends["cpu"]
    compile_rightly = backend.compile

    def compile_wrongly(program, *others):
        routines = tuple(replace(each, ops=rewrite(each.ops, each.outputs)) for each in program.routines)
        return wrap(compile_rightly(replace(program, routines=routines), *others))

    with mock.patch.object(backend, "compile", compile_wrongly):
        yield
