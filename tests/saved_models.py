"""Tiny models, saved by transformers and by smp."""

import json

import transformers

from benchmarks.their_models import untrained

CLASSES = ["sky", "road", "car"]
SIDE = 64
_STAGES = ["stage1", "stage2", "stage3", "stage4"]
TINY = {
    "Unet": {"encoder_name": "tu-test_resnet", "decoder_channels": [32, 16, 16, 8, 8]},
    "FPN": {
        "encoder_name": "tu-test_resnet",
        "decoder_pyramid_channels": 32,
        "decoder_segmentation_channels": 32,
    },
    "DeepLabV3Plus": {"encoder_name": "tu-test_resnet", "decoder_channels": 32},
    "Segformer": {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "hidden_sizes": [16, 32],
        "num_attention_heads": [1, 2],
        "decoder_hidden_size": 32,
    },
    "UperNet": {
        "backbone_config": transformers.ConvNextConfig(
            depths=[1] * 4, hidden_sizes=[16, 16, 32, 32], out_features=_STAGES
        ),
        "hidden_size": 16,
        "auxiliary_in_channels": 32,
        "auxiliary_channels": 16,
    },
    "MobileViT": {"hidden_sizes": [16, 16, 16], "aspp_out_channels": 32},
}


def save_untrained(name, folder, **settings):
    network, processor = untrained(name, CLASSES, SIDE, **TINY[name] | settings)
    network.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
