"""What every other folder builds on: errors, files, sizes, images and the spec."""
