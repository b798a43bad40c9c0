"""`httpx.Client(transport=Transport(client, {"crm": "https://crm.example.com/api"}))`"""

import httpx

from effect_client.hooks import streams, transports


class _Pieces(streams.Blocking, httpx.SyncByteStream):
    pass


class _AwaitedPieces(streams.Awaiting, httpx.AsyncByteStream):
    pass


class Transport(transports.Blocking, httpx.BaseTransport):
    _response, _stream, _pieces = httpx.Response, httpx.ByteStream, _Pieces


class AsyncTransport(transports.Awaiting, httpx.AsyncBaseTransport):
    _response, _stream, _pieces = httpx.Response, httpx.ByteStream, _AwaitedPieces
