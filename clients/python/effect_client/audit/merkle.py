"""The Merkle tree of RFC 6962.

A span is the leaves from `start` up to `end`. A proof is the hashes of certain spans, so the
functions that name those spans serve both the log that builds a proof and whoever checks it.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

Span = tuple[int, int]


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\x00" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class Frontier:
    """All that it takes to extend a tree: the roots of its perfect subtrees, largest first."""

    def __init__(self, size: int = 0, peaks: Iterable[bytes] = ()) -> None:
        self.size = size
        self.peaks = list(peaks)

    def append(self, hashed: bytes) -> list[bytes]:
        """Add a leaf's hash. Returns the subtrees that it completes: of 1, 2, 4... leaves."""
        completed, size = [hashed], self.size
        while size & 1:
            hashed = node_hash(self.peaks.pop(), hashed)
            completed.append(hashed)
            size >>= 1
        self.peaks.append(hashed)
        self.size += 1
        return completed

    def root(self) -> bytes:
        return fold(self.peaks)


def fold(peaks: Sequence[bytes]) -> bytes:
    """The hash of a span, from those of its `perfect_spans`."""
    if not peaks:
        return EMPTY_ROOT
    hashed = peaks[-1]
    for peak in reversed(peaks[:-1]):
        hashed = node_hash(peak, hashed)
    return hashed


def perfect_spans(start: int, end: int) -> list[Span]:
    """Split a subtree into those whose size is a power of two."""
    spans = []
    while start < end:
        width = 1 << ((end - start).bit_length() - 1)
        spans.append((start, start + width))
        start += width
    return spans


def inclusion_spans(index: int, size: int) -> list[Span]:
    """The siblings on the way from a leaf up to the root."""
    spans, start, end = [], 0, size
    while end - start > 1:
        middle = _middle(start, end)
        if index < middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    return spans[::-1]


def consistency_spans(old_size: int, size: int) -> list[Span]:
    """The last subtree of the old tree, unless that is all of it, and then its siblings."""
    spans, start, end = [], 0, size
    while end > old_size:
        middle = _middle(start, end)
        if old_size <= middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    if start > 0:
        spans.append((start, end))
    return spans[::-1]


def includes(root: bytes, size: int, index: int, hashed: bytes, proof: Sequence[bytes]) -> bool:
    """Whether the tree has the leaf with this hash at `index`."""
    if not 0 <= index < size or not _are_hashes([hashed, *proof]):
        return False
    spans = inclusion_spans(index, size)
    if len(spans) != len(proof):
        return False
    for (start, _), sibling in zip(spans, proof, strict=True):
        hashed = node_hash(hashed, sibling) if start > index else node_hash(sibling, hashed)
    return hashed == root


def extends(root: bytes, size: int, old_root: bytes, old_size: int, proof: Sequence[bytes]) -> bool:
    """Whether the tree begins with the old one. Nothing can be proved about an empty one."""
    if not 0 < old_size <= size or not _are_hashes(proof):
        return False
    spans = consistency_spans(old_size, size)
    if len(spans) != len(proof):
        return False
    old = new = old_root
    for (start, end), hashed in zip(spans, proof, strict=True):
        if end == old_size:
            old = new = hashed
        elif start >= old_size:
            new = node_hash(new, hashed)
        else:
            old, new = node_hash(hashed, old), node_hash(hashed, new)
    return old == old_root and new == root


def split(joined: bytes) -> list[bytes]:
    """Hashes that were stored end to end."""
    return [joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES)]


def _middle(start: int, end: int) -> int:
    return start + (1 << ((end - start - 1).bit_length() - 1))


def _are_hashes(values: Iterable[bytes]) -> bool:
    return all(len(value) == HASH_BYTES for value in values)
