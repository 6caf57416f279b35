"""Distillation: a network learns from a teacher as well as from the true masks."""
