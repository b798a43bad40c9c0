"""`httpx.Client(transport=Transport(client, {"crm": "https://crm.example.com/api"}))`"""

import httpx

from effect_client.hooks import transports


class Transport(transports.Blocking, httpx.BaseTransport):
    _response, _stream = httpx.Response, httpx.ByteStream


class AsyncTransport(transports.Awaiting, httpx.AsyncBaseTransport):
    _response, _stream = httpx.Response, httpx.ByteStream
