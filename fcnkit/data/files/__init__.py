"""A data set's files: listing them, reading their names, and choosing them by pattern."""
