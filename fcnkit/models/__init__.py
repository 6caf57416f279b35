"""Networks, checkpoints and the PyTorch engine."""

from fcnkit.core.errors import require

require("torchvision", extra="train", purpose="Working with a PyTorch model")

from fcnkit.models.checkpoint import Checkpoint, load_model  # noqa: E402
from fcnkit.models.fcn import FCN  # noqa: E402
from fcnkit.models.network import Architecture, Network, TrainableNetwork  # noqa: E402

__all__ = ["FCN", "Architecture", "Checkpoint", "Network", "TrainableNetwork", "load_model"]
