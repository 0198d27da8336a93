"""Training: stages, the step that losses read, and the loop."""
