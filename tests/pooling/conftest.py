import pytest

from tests.support.pooling import CLASSIFIER, MARCO, MINILM, save_family
from tokenmill import LLM


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("cross-encoder"), "bert", CLASSIFIER)


@pytest.fixture(scope="module")
def minilm():
    with LLM(MINILM) as llm:
        yield llm


@pytest.fixture(scope="module")
def marco():
    with LLM(MARCO) as llm:
        yield llm
