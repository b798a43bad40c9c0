"""The log of receipts: numbering, signing, proofs, exports and webhooks."""
