"""`tnt.analysis.attribute`: where the evidence for one output lies."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from tnt._text import listing
from tnt.analysis.attention import require_network
from tnt.data.labels import cell
from tnt.deploy.borrowing import evaluating, on_device_of
from tnt.deploy.prediction import require_described, require_finite, require_head
from tnt.model.checks import check_images
from tnt.model.embeddings import whole_patches
from tnt.model.network import TNT
from tnt.tasks import task_of

Target = int | str | Sequence[int | str] | Tensor | None


def attribute(model: TNT, images: Tensor, target: Target = None) -> Tensor:
    """The evidence for one output, (batch, height, width): from 0 to 1, with one value for each word.

    `target` is an output's index or name, or one for each image. The default is each image's highest output.
    For a segmenter the result is that class's probability at each pixel.
    """
    require_network(model)
    require_head(model, 1)
    check_images(images, model.config.in_chans)
    names, images = model.config.labels, on_device_of(model, images)
    given = cell(target) if not isinstance(target, str) else target
    targets = given if isinstance(given, list | tuple) else [given] * len(images)
    if len(targets) != len(images):
        raise ValueError(f"{len(targets)} targets were given for {len(images)} images")
    indices = [None if each is None else output_index(each, names) for each in targets]
    with evaluating(model) as borrowed, torch.inference_mode(False), torch.enable_grad():
        maps = [_evidence(borrowed, image[None].clone(), index) for image, index in zip(images, indices, strict=True)]
    return torch.cat(maps) if maps else images.new_zeros(0, *images.shape[2:])


def output_index(target: object, names: Sequence[str]) -> int:
    if isinstance(target, str) and target in names:
        return names.index(target)
    if isinstance(target, int) and 0 <= target < len(names):
        return target
    raise ValueError(f"the model has no output {target!r}. Its {len(names)} are {listing(map(repr, names))}")


def _evidence(model: TNT, image: Tensor, index: int | None) -> Tensor:
    config, (height, width) = model.config, image.shape[2:]
    if config.is_dense:
        with torch.no_grad():
            probabilities = model(image).float().softmax(dim=1)
        return probabilities[:, probabilities.sum(dim=(2, 3)).argmax() if index is None else index]
    pixels = whole_patches(image, config.in_chans, config.patch_size).requires_grad_()
    (words, sentences), layers = model._embed(pixels), []
    for block in model.blocks:
        layers.append(sentences)
        words, sentences = block(words, sentences)
    outputs = model.forward_head(model._features(sentences)).float()
    require_described(outputs, config)
    require_finite(outputs, image)
    score = task_of(config).evidence(outputs[0], int(outputs.argmax()) if index is None else index)
    upper = layers[len(layers) // 2 :]
    by_pixel, *by_layer = torch.autograd.grad(score, [pixels, *upper])
    with torch.no_grad():
        grid = [side // config.patch_size for side in pixels.shape[2:]]
        fine = _by_word(pixels.float(), by_pixel.float(), grid, config.words_per_side)
        coarse = _by_sentence(
            torch.stack(upper)[..., config.prefix :, :], torch.stack(by_layer)[..., config.prefix :, :]
        )
        heat = fine * F.interpolate(coarse.view(1, 1, *grid), fine.shape[2:], mode="bilinear")
        heat = F.interpolate(heat, pixels.shape[2:], mode="nearest-exact")[:, 0, :height, :width]
        return (heat / heat.amax()).nan_to_num()


def _by_sentence(sentences: Tensor, gradients: Tensor) -> Tensor:
    """What the score would lose, to first order, if a sentence were the image's mean one, summed over layers."""
    sentences = sentences.float()
    return _positive(((sentences - sentences.mean(dim=-2, keepdim=True)) * gradients).sum(dim=(0, 1, 3)))


def _by_word(pixels: Tensor, gradients: Tensor, grid: list[int], words_per_side: int) -> Tensor:
    """The same if a word's pixels were blurred into their surroundings, smoothed over its neighbours."""
    blurred = F.interpolate(
        F.interpolate(pixels, grid, mode="bilinear", antialias=True), pixels.shape[2:], mode="bilinear"
    )
    lost = ((pixels - blurred) * gradients).sum(dim=1, keepdim=True)
    lost = F.adaptive_avg_pool2d(lost, (grid[0] * words_per_side, grid[1] * words_per_side))
    return _positive(gaussian_blur(F.pad(lost, (2, 2, 2, 2)), [5, 5], [1.0, 1.0])[..., 2:-2, 2:-2])


def _positive(evidence: Tensor) -> Tensor:
    """Where one of the two views finds nothing at all, the other decides alone."""
    return evidence.relu() if evidence.max() > 0 else torch.ones_like(evidence)
