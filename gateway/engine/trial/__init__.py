"""Trying a tool with a sample request, to see whether it keeps its recovery mode's promise."""
