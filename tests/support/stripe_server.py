"""localstripe on loopback, as a process of its own: `python stripe_server.py PORT`.

Its own command listens on every address, and saves its state to a fixed path in /tmp.
"""

import sys

from aiohttp import web
from localstripe.resources import Store
from localstripe.server import app

Store.dump_to_disk = lambda store: None
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
