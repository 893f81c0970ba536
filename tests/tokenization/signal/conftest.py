import pytest
from tokenization.signal.world import SIZES, SMALL, fitted, streams


@pytest.fixture(scope="module", params=SMALL)
def two_streams(request):
    return fitted(request.param, [streams()], patch_size=SIZES, feature_dim=6, codebook_size=32)
