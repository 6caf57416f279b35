"""Rewrites of a plain graph, one to a file. None of them imports torch.

The fp16 pass is `fcnkit.runtime.fp16.convert`, because a device needs it too.
"""
