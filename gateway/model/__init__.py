"""States, keys, fingerprints, receipts and problems. No I/O."""
