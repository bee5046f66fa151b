import gc
import os
import sys
from importlib.util import find_spec

# Triton reads this when it is imported. The processes that tests start do not inherit it.
os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.scenarios")

from tests.support import warm  # noqa: E402
from tests.support.models import Reference, write_tiny_model  # noqa: E402
from tests.support.processes import clean_environment  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test-long` runs the tests that are marked long, and those that scale, at their full counts."""
    if not os.environ.get("DISAGG_FULL_TESTS"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if "repeats" in item.fixturenames:
            item.add_marker("long")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would scan torch, transformers and every test.


@pytest.fixture(scope="session", autouse=bool(find_spec("openai")))  # a GPU machine may lack it
def _every_answer_is_parsed_strictly():
    from tests.support import client, strict

    client.Call.check = strict.check


@pytest.fixture(scope="session", autouse=sys.platform == "linux" and not torch.version.cuda)
def _processes_start_warm():
    warm.enable(clean_environment())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def repeats():
    """Scales a long test down, unless DISAGG_FULL_TESTS is set."""
    return lambda quick, full: full if os.environ.get("DISAGG_FULL_TESTS") else quick


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stream(request):
    return request.param
