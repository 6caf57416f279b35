"""What the values in a mask mean, and the class files that name them."""
