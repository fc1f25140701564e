"""The parameter shapes of the models on which steps are timed."""

Shape = tuple[int, ...]


def _gpt2(width: int = 768, layers: int = 12) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    layer_norm: list[Shape] = [(width,), (width,)]
    layer = [
        *layer_norm,
        *linear(1, 3),
        *linear(1, 1),
        *layer_norm,
        *linear(1, 4),
        *linear(4, 1),
    ]
    return [(50257, width), (1024, width), *layer * layers, *layer_norm]


def _resnet50() -> list[Shape]:
    convolutions = [(64, 3, 7)]
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(blocks):
            convolutions += [
                (narrow, channels, 1),
                (narrow, narrow, 3),
                (wide, narrow, 1),
            ]
            if channels != wide:
                convolutions.append((wide, channels, 1))
            channels = wide
    shapes: list[Shape] = []
    for outputs, inputs, kernel in convolutions:
        shapes += [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]
    return [*shapes, (1000, channels), (1000,)]


MODELS: dict[str, list[Shape]] = {
    "mlp": [(64, 20), (64,), (64, 64), (64,), (3, 64), (3,)],
    "lora": [(8, 768), (768, 8)] * 224,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
}
