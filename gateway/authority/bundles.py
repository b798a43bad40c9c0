"""A policy as it is stored: the archive that `opa build -t wasm` writes."""

import io
import tarfile

from gateway.authority.wasm import WasmPolicy


def load(digest: str, bundle: bytes, timeout_seconds: float) -> WasmPolicy:
    files = _files(bundle)
    return WasmPolicy(digest, files["policy.wasm"], files.get("data.json"), timeout_seconds)


def _files(bundle: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
        opened = ((member.name, archive.extractfile(member)) for member in archive)
        return {name.lstrip("/"): file.read() for name, file in opened if file is not None}
