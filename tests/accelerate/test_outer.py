import pytest
import torch
import torch.nn.functional as F
from helpers import close
from hypothesis import given
from hypothesis import strategies as st

from tnt.accelerate.cpu import inference
from tnt.accelerate.cpu.linear import linear

DTYPES = st.sampled_from([(torch.float32, 1e-5), (torch.bfloat16, 0.02)])


@pytest.mark.kernel
@given(st.integers(0, 3), st.integers(1, 50), st.integers(1, 3), st.integers(1, 70), st.booleans(), DTYPES)
def test_attention(instruction_set, batch, tokens, heads, dim, first_only, dtypes):
    torch.manual_seed(0)
    qkv, queries = torch.randn(batch, tokens, 3 * heads * dim).to(dtypes[0]), 1 if first_only else tokens
    q, k, v = qkv.double().unflatten(2, (3, heads, dim)).permute(2, 0, 3, 1, 4)
    expected = ((q @ k.mT / dim**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)
    close(inference.attention(qkv, heads, queries).double(), expected[:, :queries], dtypes[1])


@pytest.mark.kernel
@given(st.integers(0, 9), st.integers(3, 70), DTYPES)
def test_normalize(instruction_set, rows, width, dtypes):
    torch.manual_seed(0)
    x = torch.randn(rows, width) + 3
    close(inference.normalize(x, width, 1e-5, dtypes[0]).double(), F.layer_norm(x.double(), (width,)), dtypes[1])


@pytest.mark.kernel
@given(st.integers(0, 500), st.integers(1, 40), st.integers(1, 3))
def test_product(instruction_set, rows, inputs, panels):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(64 * panels, inputs), torch.randn(64 * panels)
    expected, packed = F.linear(x.double(), weight.double(), bias.double()), inference.pack(weight)
    close(inference.product(x, packed, bias).double(), expected)
    close(inference.product(x, packed, bias, gelu=True).double(), F.gelu(expected))


@pytest.mark.skipif(not inference.has_bfloat16_product(), reason="needs AVX-512 with bfloat16")
@given(st.integers(0, 300), st.integers(1, 20), st.integers(1, 2))
def test_product_in_bfloat16(rows, pairs, panels):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 2 * pairs).bfloat16(), torch.randn(64 * panels, 2 * pairs).bfloat16()
    x[:1, 0], bias = float("nan"), torch.randn(64 * panels)
    expected, packed = F.linear(x.double(), weight.double(), bias.double()), inference.pack(weight)
    for got, wanted, rounding in [
        (inference.product(x, packed, bias, narrow=True), expected, 2**-8),
        (inference.product(x, packed, bias, gelu=True, narrow=True), F.gelu(expected), 2**-8),
        (inference.product(x, packed, bias), expected, 0),
    ]:
        torch.testing.assert_close(got.double(), wanted, rtol=rounding, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 256), (256, 128)])
def test_linear_has_first_and_second_gradients_and_allows_work_in_place(inputs, outputs):
    tensors = [torch.randn(3, 200, inputs), torch.randn(outputs, 2 * inputs)[:, ::2] / 16, torch.randn(outputs)]

    def results(function, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        out = function(*leaves).tanh_()
        first = torch.autograd.grad(out.sum(), leaves, create_graph=True)
        return [out, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)]

    for got, expected in zip(results(linear, torch.float32), results(F.linear, torch.float64), strict=True):
        close(got.double(), expected, 1e-5 * expected.abs().max().item())
