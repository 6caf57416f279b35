"""Training: the recipe, augmentation and the loop."""

import fcnkit.models  # noqa: F401  (names the extra to install, if PyTorch is missing)
