"""DETR, Deformable DETR and RT-DETR, with their original heads or E-DETR's.

B images, P positions over all levels, D channels, Q queries, L decoder layers, K classes, G object slots.
Inside these detectors a box is `cx cy w h`, as fractions of its image.
"""
