"""Registration of serial sections in different stains, from tiles to whole slides."""
