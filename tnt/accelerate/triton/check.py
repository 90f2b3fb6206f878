"""The self-check: the kernels, as compiled for a call, against the plain block in float64."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tnt.accelerate.backend import WORDS, Inner, InnerWeights
from tnt.accelerate.triton import plain, precision

# The error allowed, as a share of the largest value. TF32 has float16's digits.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 6e-2}
_SENTENCES = 11  # several tiles, the last one not full


def why_wrong(like: Inner, backward: bool) -> str | None:
    """Why one pass cannot be trusted for calls with this one's device, widths and dtypes."""
    # A new thread has none of the caller's modes: autocast, inference, hooks on saved tensors, a default device.
    with ThreadPoolExecutor(1) as pool:
        try:
            return None if pool.submit(_agrees, like, backward).result() else "it disagrees with the plain block"
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernel
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            return f"it could not be compiled or run ({type(error).__name__}: {last_line[:200]})"


def _agrees(like: Inner, backward: bool) -> bool:
    from tnt.accelerate.triton import launch

    call, grad = _example(like, backward)
    exact = call._replace(
        words=_exact(call.words),
        keep=None if call.keep is None else _exact(call.keep),
        weights=InnerWeights(*map(_exact, call.weights)),
    )
    if backward:
        (dwords, dweights), (true_words, true_weights) = (
            launch.backward(call, grad),
            plain.backward(exact, _exact(grad)),
        )
        pairs = [(dwords, true_words), *zip(dweights, true_weights, strict=True)]
    else:
        pairs = [(launch.forward(call), plain.forward(exact))]
    dtypes = [tensor.dtype for tensor in (call.words, *call.weights)] + [torch.float16] * precision.uses_tf32(call)
    tolerance = max(_TOLERANCES[dtype] for dtype in dtypes)
    return all((_exact(got) - truth).abs().max() <= tolerance * truth.abs().max() for got, truth in pairs)


def _example(like: Inner, backward: bool) -> tuple[Inner, Tensor]:
    """A call and a gradient with values of their own, since the caller's may be zero or not finite."""
    from tnt.accelerate.triton import launch

    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    weights = InnerWeights(*(noise(*w.shape) * (w.shape[1] ** -0.5 if w.ndim == 2 else 0.3) for w in like.weights))
    weights = weights._replace(norm1_weight=weights.norm1_weight + 1, norm2_weight=weights.norm2_weight + 1)
    weights = InnerWeights(*(new.to(old) for new, old in zip(weights, like.weights, strict=True)))
    # In the backward pass, some programs must come round to a second tile and add to their sums.
    count = _SENTENCES + (launch.most_at_once(like) if backward else 0)
    words, grad = (noise(count, WORDS, like.words.shape[-1]).to(like.words) for _ in range(2))
    keep = (1.25 * (noise(2, count) > -0.8)).to(like.words)
    return Inner(words, keep, weights, like.heads, 1e-5, 1e-2), grad


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64)
