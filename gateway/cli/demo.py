"""effect-gateway demo"""

from gateway.cli import common

app = common.group("")


@app.command()
def demo() -> None:
    """Watch a retry, a crash and a revocation, in a temporary folder. It needs no setup."""
    from gateway.demo import tour

    tour.play()
