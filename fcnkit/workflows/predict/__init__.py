"""`predict`: masks, overlays, pre-labels and maps, from images, GeoTIFFs and videos."""
