"""Faster R-CNN with a feature pyramid.

Shapes in this package: B images, G object slots, A anchors, R boxes an image, D feature width,
C known classes, and K = C + 1 outputs with background last.
"""
