"""Georeferenced TIFFs, through rasterio: read in strips, and answered with a mask or GeoJSON."""
