"""Test on fold 2 of the patients, and train on the others."""

data = dict(fold=2)
