import pytest
import torch
from helpers import configs
from hypothesis import given
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import tnt
from tnt.analysis.cost import multiply_adds, parameters, summary, vit_multiply_adds
from tnt.factory import PRESETS


@pytest.mark.parametrize(("name", "giga"), [("tnt_ti", 1.4), ("tnt_s", 5.2), ("tnt_b", 14.1)])
def test_the_papers_totals(name, giga):
    assert multiply_adds(PRESETS[name]).total / 1e9 == pytest.approx(giga, abs=0.06)  # TNT-B is 14.05


def test_the_papers_formulas():
    n, m, c, d = 196, 16, 24, 384
    work = multiply_adds(PRESETS["tnt_s"])
    assert (work.inner, work.fusion) == (12 * 2 * n * m * c * (6 * c + m), 12 * n * m * c * d)
    assert work.outer == 12 * 2 * (n + 1) * d * (6 * d + n + 1)
    assert round(vit_multiply_adds(PRESETS["tnt_s"]) / 1e9, 1) == 4.6  # DeiT-S
    assert round((work.inner + work.fusion + work.outer) / work.outer, 2) == 1.14
    with torch.device("meta"):
        assert summary(tnt.tnt_s())["ratio_to_vit"] == pytest.approx(5.2 / 4.6, abs=0.01)


@given(configs())
def test_each_part_against_torchs_counter(config):
    model = tnt.TNT(config)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, config.in_chans, *config.input_size))
    counts, work = counter.get_flop_counts(), multiply_adds(config)
    assert counter.get_total_flops() == 2 * work.total
    for part in ("inner", "fusion", "outer"):
        assert sum(sum(ops.values()) for name, ops in counts.items() if name.endswith(part)) == 2 * getattr(work, part)
        modules = filter(None, (getattr(block, part) for block in model.blocks))
        assert getattr(parameters(model), part) == sum(p.numel() for module in modules for p in module.parameters())
