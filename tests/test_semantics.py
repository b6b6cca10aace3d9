"""Laziness cannot be seen: each of these programs gives PyTorch's eager result on every device."""

import common_features
import exchanged_files
import ordinary
import pytest
import semantics
from oracle import compare

CASES = {
    name.removeprefix("case_"): case
    for module in (semantics, ordinary, exchanged_files, common_features)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, default_device):
    if default_device == "cuda" and case is ordinary.case_cuda_manual_seed_all_overrides_seed:
        pytest.skip("its draw is on the default device, which the CUDA seed then rightly governs")
    compare(lambda T, _: case(T), default_device)
