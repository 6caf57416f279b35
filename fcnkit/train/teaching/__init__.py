"""Learning from unlabelled images: a frozen foundation model labels them for the FCN."""
