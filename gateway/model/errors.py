"""The root of the errors that the gateway raises on purpose."""


class GatewayError(Exception):
    """An error whose message is written for the person or model that reads it."""
