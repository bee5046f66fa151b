import openai
import pytest

from tests.support.manifests import manifest
from tests.support.up import Up


@pytest.fixture(scope="module")
def served(tiny):
    """One CTX and one GEN, with chunks of 32 and 200 tokens."""
    with Up(
        manifest(tiny, ctx={"maxBatchTokens": 32}, gen={"maxBatchTokens": 200}, model={"maxLength": 2048})
    ) as up:
        yield up
        assert "Restarting" not in up.log


@pytest.fixture
def sdk(served):
    with openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="none", _strict_response_validation=True
    ) as client:
        yield client
