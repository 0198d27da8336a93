"""Test on fold 1 of the patients, and train on the others."""

data = dict(fold=1)
