"""`tnt train`."""

from pathlib import Path

from tnt.training.settings import Precision, Recipe


def train(
    data: Path,
    /,
    out: Path,
    model: str | None = None,
    pretrained: bool = False,
    from_vit: str | None = None,
    recipe: Recipe | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    img_size: int | None = None,
    seed: int | None = None,
    no_flip: bool = False,
    freeze_backbone: bool = False,
    skip_unreadable: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    precision: Precision | None = None,
    accumulate: int | None = None,
    workers: int | None = None,
    grad_checkpointing: bool = False,
    compile: bool = False,
    no_kernel: bool = False,
) -> None:
    """Train a classifier on folders of images.

    Args:
        data: A folder with train/ and val/, or with one folder per class.
        out: The folder for the run and its best model.
        model: A preset, file, folder or hub id. Unset: tnt_nano, or tnt_s with --pretrained.
        pretrained: Start the preset from its published ImageNet weights.
        from_vit: Grow the model from this pretrained ViT, a hub id or folder.
        recipe: Unset: finetune for a trained model, otherwise scratch.
        epochs: Unset: follows from the number of images.
        batch_size: Images per step, over all processes. Unset: follows from the number of images.
        lr: The peak learning rate. Unset: follows from the recipe, batch size and model.
        img_size: The side of the input in pixels. Unset: the model's.
        seed: Seeds the weights, the split and the augmentation. Unset: 0.
        no_flip: Never mirror images, as for text or digits.
        freeze_backbone: Train the head alone.
        skip_unreadable: List unreadable images and go on without them.
        resume: Go on with the run in --out.
        overwrite: Replace the run in --out.
        device: cpu, cuda or mps. Unset: the best there is.
        precision: Unset: mixed precision on CUDA, otherwise float32.
        accumulate: Split each batch into this many passes, to save memory.
        workers: Processes that load images.
        grad_checkpointing: Recompute activations, to save memory.
        compile: Use torch.compile.
        no_kernel: Use plain PyTorch operators only.
    """
    import tnt

    with tnt.use_kernel(not no_kernel):
        tnt.train(
            data,
            out,
            model=model,
            pretrained=pretrained,
            from_vit=from_vit,
            img_size=img_size,
            resume=resume,
            overwrite=overwrite,
            device=device,
            recipe=recipe,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            seed=seed,
            precision=precision,
            accumulate=accumulate,
            workers=workers,
            # None leaves a setting to the recipe, or to the run that is resumed.
            flip=False if no_flip else None,
            freeze_backbone=freeze_backbone or None,
            skip_unreadable=skip_unreadable or None,
            grad_checkpointing=grad_checkpointing or None,
            compile=compile or None,
        )
