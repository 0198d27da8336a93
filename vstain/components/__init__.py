"""The registered networks, one module or package for each kind."""
