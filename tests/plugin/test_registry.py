"""Plugins as pip leaves them: a module and an entry point."""

import logging

import numpy as np
import pytest

import edgeattn
from edgeattn.plugin import Availability, DeviceInfo, SimpleBackend, choice, registry

X = np.arange(16, dtype=np.float32).reshape(1, 1, 2, 8)
PLUGIN = """
from edgeattn.plugin import SimpleBackend, hookimpl

class Mine(SimpleBackend):
    name = "mine"
    def attention(self, q, k, v, spec): return q
    {body}

@hookimpl
def edgeattn_backends():
    return [Mine()]
"""


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", None)
    monkeypatch.setattr(choice, "_said", set())


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source):
        module = f"plugin_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / "mine-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[edgeattn]\nmine = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return write


class Echo(SimpleBackend):
    name = "echo"

    def attention(self, q, k, v, spec):
        return q


def auto():
    return edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8).backend


def test_an_installed_plugin_runs_when_named_and_only_then(install):
    install(PLUGIN.format(body=""))
    np.testing.assert_array_equal(edgeattn.attention(X, X, X, backend=" Mine "), X)
    assert auto() != "mine"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_driver", "No module named 'no_such_driver'"),
        ("raise SystemExit('two\\nlines')", "SystemExit: two lines"),
        ("def broken(:", "SyntaxError"),
        ("def edgeattn_backends(): return []", "marked @hookimpl"),
        (PLUGIN.format(body="def __init__(self): 1 / 0"), "ZeroDivisionError"),
        (PLUGIN.format(body="interface = 99"), "interface 99"),
        (PLUGIN.format(body="name = 'cpu'"), "cpu is taken"),
        (PLUGIN.format(body="name = 'a:b'"), "needs a name"),
        (PLUGIN.format(body="def probe(self): raise OSError('no bus')"), "OSError: no bus"),
    ],
    ids=range(9),
)
def test_a_broken_plugin_is_one_line_and_the_rest_works(install, source, reason):
    install(source)
    found = {backend.name: backend for backend in edgeattn.backends()}
    assert not found["mine"].available
    assert reason in found["mine"].reason and "\n" not in found["mine"].reason
    np.testing.assert_array_equal(edgeattn.attention(X, X, X * 0 + 3, backend="cpu"), X * 0 + 3)
    with pytest.raises(edgeattn.Unsupported, match="backend mine is not available"):
        edgeattn.attention(X, X, X, backend="mine")


def test_an_unknown_backend_points_at_the_plugins_that_failed(install):
    install("import no_such_driver")
    with pytest.raises(edgeattn.Unsupported, match=r"no backend 'npu'.*plugin_.*no_such_driver"):
        edgeattn.attention(X, X, X, backend="npu")


def test_a_wrong_shape_names_the_backend():
    edgeattn.register(Echo())
    with pytest.raises(edgeattn.Error, match=r"backend echo returned shape \(1, 1, 2, 8\).*\(1, 1, 2, 4\)"):
        edgeattn.attention(X, X, X[..., :4], backend="echo")


def test_a_named_backend_that_declines_fails_but_auto_moves_on_and_says_so(caplog):
    edgeattn.register(type("Eager", (Echo,), {"priority": 1000})())
    assert auto() == "echo"
    with pytest.raises(edgeattn.Unsupported, match=r"echo declines.*softcap"):
        edgeattn.attention(X, X, X, softcap=5, backend="echo")
    with caplog.at_level(logging.WARNING, "edgeattn"):
        np.testing.assert_array_equal(edgeattn.attention(X, X, X * 0 + 3, softcap=5), X * 0 + 3)
    assert "using backend cpu, because backend echo declines" in caplog.text


def test_auto_never_takes_a_software_gpu():
    class Software(Echo):
        priority = 1000

        def probe(self):
            return Availability((DeviceInfo("rasteriser", software=True),))

    edgeattn.register(Software())
    assert auto() != "echo"
    np.testing.assert_array_equal(edgeattn.attention(X, X, X, backend="echo"), X)


@pytest.mark.parametrize(("text", "device"), [("echo", 1), ("echo:0", 0), ("echo:1", 1)])
def test_the_name_of_a_choice_gives_the_same_device_again(text, device):
    """Models and the kit hand a choice on by its name."""

    class Two(Echo):
        def probe(self):
            return Availability((DeviceInfo("rasteriser", software=True), DeviceInfo("card")))

    edgeattn.register(Two())
    name = edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8, backend=text).backend
    assert choice.choose(name, None, []).target.device == device
