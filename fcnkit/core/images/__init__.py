"""Images: reading and writing their files, and turning their arrays into what a network takes."""
