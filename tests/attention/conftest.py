import pytest
import torch

from thresher.gpu.devices import is_hopper


@pytest.fixture(params=["triton", pytest.param("sm90", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "sm90" and not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    return request.param
