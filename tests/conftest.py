"""Every test that asks for `device` runs on each backend, and skips with a reason where that cannot start."""

import os

import pytest

BACKENDS = os.environ.get("LAZYGRAD_TEST_DEVICES", "cpu,opencl,cuda").split(",")


@pytest.fixture(params=BACKENDS)
def device(request):
    from lazygrad.runtime.backends import open_device

    try:
        open_device(request.param)
    except RuntimeError as error:
        pytest.skip(str(error))
    return request.param
