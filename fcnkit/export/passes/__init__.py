"""Rewrites of a plain graph, one to a file. None of them imports torch.

The fp16 pass is `fcnkit.runtime.graph.half`, because a device needs it too.
"""
