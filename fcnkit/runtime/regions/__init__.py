"""A mask's connected regions: finding them, tracing and simplifying outlines, removing specks."""
