"""IHC4BC as it is downloaded, on the first of four patient-level folds."""

data = dict(dataset=dict(type="ihc4bc"), folds=4, fold=1)
