"""What `save_pretrained` writes, in transformers and in segmentation_models.pytorch."""
