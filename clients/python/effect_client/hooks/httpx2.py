"""`httpx2.Client(transport=Transport(client, {"crm": "https://crm.example.com/api"}))`"""

import httpx2

from effect_client.hooks import streams, transports


class _Pieces(streams.Blocking, httpx2.SyncByteStream):
    pass


class _AwaitedPieces(streams.Awaiting, httpx2.AsyncByteStream):
    pass


class Transport(transports.Blocking, httpx2.BaseTransport):
    _response, _stream, _pieces = httpx2.Response, httpx2.ByteStream, _Pieces


class AsyncTransport(transports.Awaiting, httpx2.AsyncBaseTransport):
    _response, _stream, _pieces = httpx2.Response, httpx2.ByteStream, _AwaitedPieces
