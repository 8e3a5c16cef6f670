"""A package, so that its daemon stops when its tests end."""
