"""Which members of a JSON answer hold links that a client follows, and which hold users' data."""

import re
from collections.abc import Sequence
from functools import lru_cache

# These match a name in lower case, without its punctuation.
_LINK = re.compile(
    r"self|href|first|last|prev|previous|next|odataid|(self|next|prev)\w*(ur[il]|link)"
)
_LINKS = re.compile(r"links|\w*ur[il]s")
_ADDRESS = re.compile(r"\w*(ur[il]|link|href|location)s?")
# An address that a person or a browser opens, or that the tool itself is to call.
_FOR_OTHERS = re.compile(
    r"html|web|browser|perma|share|public|hosted|avatar|icon|image|photo|thumbnail|clone|login"
    r"|authoriz|checkout|hook|callback|fallback|redirect|return|notif|success|cancel|target"
)
_USERS_OWN = re.compile(r"hook|callback|subscription|metadata|config|settings|custom(?!er)")
_OF_WEBHOOKS = re.compile(r"hook|callback", re.IGNORECASE)
# Such a URL is opened without a token, which the gateway would refuse.
_SIGNED = re.compile(r"[?&](?:[\w-]*signature|sig|token|access_token)=", re.IGNORECASE)
# A cursor in base64 may begin with a slash too.
_CURSOR = re.compile(r"[a-z\d/]*+[A-Z+][A-Za-z\d+/]*+=*")
_ABSOLUTE = re.compile(r"https?://", re.IGNORECASE)


class LinkNames:
    """`fields` are a tool's `link_fields`, and `path` is the request's."""

    def __init__(self, fields: Sequence[str], path: str) -> None:
        self._fields = fields
        self._is_about_webhooks = bool(_OF_WEBHOOKS.search(path))

    def is_link(self, holder: str, name: str, value: str) -> bool:
        """`holder` names the object that has the member `name`."""
        if f"!{name}" in self._fields or value.split() != [value]:
            return False
        if not _ABSOLUTE.match(value):
            is_path = value.startswith(("/", "../")) and not _CURSOR.fullmatch(value)
            return is_path and name in self._fields
        return name in self._fields or (
            _says_link(holder, name, self._is_about_webhooks) and not _SIGNED.search(value)
        )


@lru_cache(maxsize=1024)
def _says_link(holder: str, name: str, is_about_webhooks: bool) -> bool:
    holder, name = (re.sub(r"[\W_]+", "", each.lower()) for each in (holder, name))
    if _LINK.fullmatch(name):
        return not (name == "href" and _FOR_OTHERS.search(holder))
    if _FOR_OTHERS.search(name) or _FOR_OTHERS.search(holder) or _USERS_OWN.search(holder):
        return False
    return bool(_LINKS.fullmatch(holder) or (_ADDRESS.fullmatch(name) and not is_about_webhooks))
