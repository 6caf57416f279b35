"""`suggest`: which images, or frames of a video, to label next."""
