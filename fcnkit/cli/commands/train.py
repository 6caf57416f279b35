from pathlib import Path
from typing import Annotated

from typer import Option

from fcnkit.cli import options
from fcnkit.cli.data_options import takes_data
from fcnkit.cli.printing import command_line
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table


@takes_data
def command(
    data: DataOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", help="[default: fcn8s.pt, or MODEL.pt]")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="fcn32s, fcn16s or fcn8s; for dinov2 also fcn4s or fcn2s.  "
            "[default: fcn8s, or finer for thin classes]"
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        Option(
            help="dinov2, the default, resnet18, resnet34, resnet50, mobilenetv3, vgg16 "
            "or timm/NAME."
        ),
    ] = None,
    upsample: Annotated[str | None, Option(help="bilinear, the default, or learned.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="[default: by the size of the data]")] = None,
    batch_size: Annotated[
        int | None,
        Option(min=1, help="Crops a step, for each process.  [default: 4 to 16]"),
    ] = None,
    crop: Annotated[
        str | None, Option(help="HEIGHTxWIDTH, in multiples of 32.  [default: up to 352x352]")
    ] = None,
    max_side: Annotated[
        int | None,
        Option(help="Shrink larger images to this, also when it runs.  [default: as needed]"),
    ] = None,
    scale: options.Scale = None,
    optimizer: Annotated[
        str, Option(help="adamw, or sgd for the classic tutorial recipe.")
    ] = "adamw",
    lr: Annotated[float | None, Option(help="[default: 0.003; for sgd 0.01]")] = None,
    weight_decay: Annotated[float | None, Option(help="[default: 0.01; for sgd 0.001]")] = None,
    augment: Annotated[bool, Option(help="Random scale, flip, colour and pasted objects.")] = True,
    pretrained: Annotated[bool, Option(help="Start from pretrained weights.")] = True,
    weights: Annotated[
        Path | None, Option(help="Pretrained weights on this machine, instead of the hub's.")
    ] = None,
    init: Annotated[Path | None, Option(help="A model to fine-tune, on any classes.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last epoch.")] = False,
    unlabelled: options.Unlabelled = None,
    teacher: Annotated[
        str | None,
        Option(
            help="A trained dinov2 .pt to learn from; or a DINOv2's name on the hub, or folder, "
            "to train one on.  [default with --unlabelled: the small one]"
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For weights, order and crops.")] = 0,
) -> None:
    """Train an FCN on labelled images.

    Example: fcnkit train my-export -o fcn8s.pt
    """
    from fcnkit.core.sizes import Size
    from fcnkit.train.distillation.pseudo_labels import Distillation
    from fcnkit.train.recipe import Recipe
    from fcnkit.train.run import train
    from fcnkit.train.start import Start

    choices = {"model": model, "backbone": backbone, "upsample": upsample}
    stated = {name: value for name, value in choices.items() if value is not None}
    recipe = Recipe(
        epochs=epochs,
        batch_size=batch_size,
        crop=None if crop is None else Size.parse(crop),
        optimizer=optimizer,
        learning_rate=lr,
        weight_decay=weight_decay,
        augment=augment,
        pretrained=pretrained,
        seed=seed,
    )
    distillation = Distillation(unlabelled, teacher) if unlabelled or teacher else None
    start = Start(choices=stated, weights=weights, init=init)
    done = train(
        data,
        output,
        start,
        recipe,
        max_side=max_side,
        scale=scale,
        resume=resume,
        distillation=distillation,
    )
    if done is None:
        return
    if done.accuracy:
        by_class = ((name, f"{iou:.1%}") for name, iou in done.accuracy.iou.items())
        print(table([("class", "IoU on val"), *by_class]))
    if done.earlier_model:
        print(f"kept the earlier {done.path} as {done.earlier_model}")
    print(
        f"wrote {done.path}" + (f": mIoU {done.accuracy.miou:.1%} on val" if done.accuracy else "")
    )
    print(f"report: {done.report}\nnext: {command_line('export', done.path)}")
