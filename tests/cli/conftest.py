import pytest

from chatmodels import write_chat_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("tiny") / "my modèl")
