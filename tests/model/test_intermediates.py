import pytest
import timm
import torch
from helpers import close, perturb, tiny

import tnt


@pytest.mark.parametrize(
    "arguments",
    [{}, {"indices": 2, "norm": True}, {"indices": [-2, 0], "stop_early": True, "return_prefix_tokens": True},
     {"output_fmt": "NLC", "intermediates_only": True}],
)  # fmt: skip
def test_matches_timm(arguments, tmp_path):
    sizes = {"embed_dim": 16, "inner_dim": 4, "depth": 3, "num_heads_inner": 2, "num_heads_outer": 2}
    theirs = perturb(timm.models.tnt.TNT((32, 48), **sizes)).eval()
    torch.save(theirs.state_dict(), tmp_path / "timm.pth")
    ours = tnt.load(tmp_path / "timm.pth", inner_heads=2, outer_heads=2, img_size=(32, 48))
    images = torch.randn(2, 3, 32, 48)
    close(ours.forward_intermediates(images, **arguments), theirs.forward_intermediates(images, **arguments))


@pytest.mark.parametrize(("design", "reach"), [("paper", (0, 3)), ("released", (-3, 3)), ("legacy", (-3, 3))])
def test_each_word_lands_on_the_pixels_that_it_came_from(design, reach):
    model = tiny(design=design, patch_size=16, word_size=4)
    torch.nn.init.zeros_(model.blocks[0].inner.attn.proj.weight)  # so that words do not mix
    images = torch.randn(1, 3, 30, 48, requires_grad=True)
    [(sentences, words)] = model.forward_intermediates(images, [0], intermediates_only=True, return_words=True)
    assert (sentences.shape, words.shape) == ((1, 16, 2, 3), (1, 4, 8, 12))
    for y, x in [(1, 2), (5, 9), (2, 7), (6, 1)]:
        [gradient] = torch.autograd.grad(words[0, 0, y, x], images, retain_graph=True)
        ys, xs = gradient[0].any(0).nonzero().T
        assert (ys.min(), ys.max(), xs.min(), xs.max()) == tuple(4 * at + end for at in (y, x) for end in reach)


@pytest.mark.parametrize("indices", [0, 3, [2], [-3], []])
def test_layers_out_of_range(indices):
    with pytest.raises(ValueError, match="layers"):
        tiny().forward_intermediates(torch.randn(1, 3, 16, 16), indices)
