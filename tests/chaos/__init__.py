"""The fault harness: real processes, faults from outside, and an independent checker."""
