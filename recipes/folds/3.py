"""Test on fold 3 of the patients, and train on the others."""

data = dict(fold=3)
