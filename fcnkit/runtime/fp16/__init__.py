"""Converting a model to half precision, which a device can do as it loads the model."""
