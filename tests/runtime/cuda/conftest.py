import mock_cuda_driver
import pytest


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory):
    """The environment variables that make a process use the mock driver."""
    if not mock_cuda_driver.is_available():
        pytest.skip("the mock driver needs jax[cuda13]")
    return mock_cuda_driver.build_driver(tmp_path_factory.mktemp("mock-driver"))
