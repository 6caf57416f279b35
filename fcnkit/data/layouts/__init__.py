"""The ways that labelling tools arrange their files, one to a module."""
