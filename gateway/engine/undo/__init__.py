"""Taking effects back. An undo is admitted, sent and recovered as any other effect."""
