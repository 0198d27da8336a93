"""Test on fold 4 of the patients, and train on the others."""

data = dict(fold=4)
