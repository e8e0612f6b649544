import signal
import socket

import openai
import pytest

import phone
from chatmodels import write_chat_model
from commands import assert_mistake, edgeattn_here, edgeattn_serving
from embedders import write_embedder
from serving import ENDLESS, Served


def test_prepared_folders_are_served_with_a_phones_packages_until_ctrl_c(tmp_path):
    for name, write in (("chat", write_chat_model), ("vectors", write_embedder)):
        prepared = edgeattn_here("prepare", write(tmp_path / f"{name}-source"), "-o", tmp_path / name)
        assert prepared.returncode == 0, prepared
    environment = phone.environment(tmp_path / "phone") | {"EDGEATTN_API_KEY": "sesame"}
    with edgeattn_serving(tmp_path / "chat", tmp_path / "vectors", env=environment) as (process, port):
        served = Served(port, "sesame")
        assert served.ask("/v1/models")[0] == 401
        assert served.client.embeddings.create(model="vectors", input="secret", encoding_format="float").data
        with pytest.raises(openai.BadRequestError, match="llguidance"):
            served.chat(response_format={"type": "json_object"})
        with served.chat([{"role": "user", "content": "secret " * 50}], stream=True, **ENDLESS):
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_it_listens_beyond_loopback_only_with_a_key(host):
    assert_mistake(edgeattn_here("serve", "absent", "--host", host), host, "--api-key")
    assert_mistake(edgeattn_here("serve", "absent", "--host", host, "--api-key", ""), "API key")


def test_a_port_in_use_is_named_before_any_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_mistake(edgeattn_here("serve", "absent", "--port", port), str(port), "in use")
