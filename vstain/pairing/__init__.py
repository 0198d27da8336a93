"""Making a training set of registered pairs, from folders of tiles or from whole slides."""
