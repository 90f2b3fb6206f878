"""`tnt info`."""

from dataclasses import asdict

from tnt._files import to_json
from tnt._text import listing


def info(model: str, /, json: bool = False, no_kernel: bool = False) -> None:
    """Print a model's config, size and cost, and which path its inner blocks take.

    Args:
        model: A preset, file, folder or hub id.
        json: Print one JSON object.
        no_kernel: Report as with the kernel switched off.
    """
    import tnt
    from tnt.analysis.cost import summary
    from tnt.factory import open_model
    from tnt.training.world import pick_device

    network = open_model(model).eval().to(pick_device(None))
    with tnt.use_kernel(not no_kernel):
        facts = summary(network)
    config = asdict(network.config)
    if json:
        print(to_json({"config": config, **facts}))
        return
    config["class_names"] = listing(config["class_names"] or [None])
    for name, value in config.items():
        print(f"{name:<17}{value}")
    print(f"\n{'':<10}{'parameters':>14}{'multiply-adds':>18}")
    for part, count in facts["parameters"].items():
        print(f"{part:<10}{count:>14,}{facts['multiply_adds'][part]:>18,}")
    print(f"\n{facts['ratio_to_vit']:.2f} times the multiply-adds of a plain ViT of this width and depth")
    print(f"inner blocks: {facts['inner_path']}")
