"""Pascal VOC's class names and colour map."""

Colour = tuple[int, int, int]

VOID = 255
VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair",
    "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
)  # fmt: skip


def _colour(label: int) -> Colour:
    """Deal the label's bits to red, green and blue in turn, from each channel's top bit down."""
    channels = [0, 0, 0]
    for bit in range(8):
        channels[bit % 3] |= (label >> bit & 1) << (7 - bit // 3)
    return channels[0], channels[1], channels[2]


VOC_COLOURS = tuple(_colour(label) for label in range(256))
