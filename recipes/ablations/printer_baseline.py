"""Baseline: neither style prototypes nor registration."""

extends = ["ablations/printer_reg_only", "ablations/printer_no_nmi"]

registration = None

stages = dict(translator=dict(losses=dict(smoothness=None)))
