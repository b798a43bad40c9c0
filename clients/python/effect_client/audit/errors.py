"""The one error that checking raises."""


class Invalid(ValueError):
    """A key, a checkpoint, a proof or a receipt does not hold. The message says why."""
