import pytest


@pytest.fixture(params=["xla", "ffi"])
def implementation(request):
    return request.param
