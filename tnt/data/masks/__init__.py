"""Segmentation masks as people save them: from files and polygons to a class index for each pixel."""
