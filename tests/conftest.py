import pytest

pytest_plugins = ["pallas_plugin"]


@pytest.fixture(params=["xla", "ffi"])
def implementation(request):
    return request.param
