"""Jobs that span the other packages. Each returns data; the command line prints it."""
