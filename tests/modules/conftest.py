import pytest

from tests.modules.helpers import MODULES


@pytest.fixture(params=MODULES)
def base(request):
    """Each of the module classes."""
    return request.param
