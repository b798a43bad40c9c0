"""Undoing an effect or a run, and recalling what a caller, a grant or a run has done."""
