"""Checking receipts offline. Nothing here needs a gateway, a database or a network."""

from effect_client.audit.errors import Invalid
from effect_client.audit.exports import Report, verify
from effect_client.audit.notes import Checkpoint, VerifierKey
from effect_client.audit.proofs import Proof, check_consistency, leaf_of

__all__ = [
    "Checkpoint",
    "Invalid",
    "Proof",
    "Report",
    "VerifierKey",
    "check_consistency",
    "leaf_of",
    "verify",
]
