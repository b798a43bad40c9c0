"""`httpx2.Client(transport=Transport(client, {"crm": "https://crm.example.com/api"}))`"""

import httpx2

from effect_client.hooks import transports


class Transport(transports.Blocking, httpx2.BaseTransport):
    _response, _stream = httpx2.Response, httpx2.ByteStream


class AsyncTransport(transports.Awaiting, httpx2.AsyncBaseTransport):
    _response, _stream = httpx2.Response, httpx2.ByteStream
