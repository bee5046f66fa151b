import pytest

from disagg_worker.kernels.reference.backend import ReferenceBackend
from tests.support.engine import native


@pytest.fixture(params=["native", pytest.param("torch", marks=pytest.mark.slow)])
def backend(request):
    return native() if request.param == "native" else ReferenceBackend()
