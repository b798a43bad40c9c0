"""Effect Gateway: one effect for each key, under the authority that holds now."""
