"""Paged attention against attention written out in float64, on pools that are NaN wherever no query attends."""

import pytest
import torch

from paged_cases import RULES, expected_outputs, paged_case
from treadle.kernels import paged_attention


@pytest.mark.parametrize("rule", RULES)
def test_the_reference_attends_to_its_own_tokens_only(rule):
    case = paged_case([1, 16, 0, 17, 75], rule)
    torch.testing.assert_close(paged_attention.reference(*case), expected_outputs(*case).float())
