import pytest
import torch
from helpers import digits, quick_contract, small_model
from toy_methods import GrowingAdapters, ReplayStream

from cambium.methods.base import registry
from cambium.testing import check_method

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_half_precision_features_agree_with_the_cpu():
    engines = [
        small_model(device="cpu").engine,
        small_model(device="cuda", precision="auto").engine,
    ]
    cpu, gpu = (e.features(digits(range(10)).with_view(e.view)) for e in engines)
    assert engines[1].hardware.precision in ("bf16", "fp16")
    assert torch.cosine_similarity(cpu, gpu).min() > 0.999


@pytest.mark.parametrize("method", [*registry.available(), GrowingAdapters, ReplayStream])
def test_the_contract_holds_on_the_gpu(method):
    check_method(method, **quick_contract(method) if isinstance(method, str) else {}, device="cuda")
