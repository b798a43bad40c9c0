"""Telling from a description's words that a GET changes something."""

import re

from gateway.importer.words import words

_ACTS = {
    *("accept", "acknowledge", "activate", "add", "apply", "approve", "archive", "assign"),
    *("attach", "ban", "buy", "cancel", "change", "charge", "clear", "close", "confirm"),
    *("connect", "create", "deactivate", "decline", "delete", "deploy", "destroy", "detach"),
    *("disable", "disconnect", "edit", "enable", "erase", "exchange", "execute", "flush"),
    *("grant", "indicate", "insert", "install", "invalidate", "invite", "join", "kick", "kill"),
    *("leave", "lock", "login", "logout", "mark", "merge", "modify", "move", "notify", "open"),
    *("pause", "pay", "post", "publish", "purge", "push", "reboot", "refund", "regenerate"),
    *("register", "reject", "reload", "remove", "rename", "renew", "request", "resend", "reset"),
    *("restart", "restore", "resume", "revoke", "rotate", "run", "save", "send", "set", "share"),
    *("shutdown", "start", "stop", "submit", "subscribe", "suspend", "terminate", "toggle"),
    *("transfer", "trigger", "unassign", "uninstall", "unlock", "unregister", "unsubscribe"),
    *("update", "upload", "withdraw", "write"),
}
_READS = {
    *("check", "compare", "count", "describe", "download", "export", "fetch", "find", "get"),
    *("history", "index", "info", "list", "look", "lookup", "preview", "query", "read"),
    *("retrieve", "return", "search", "show", "status"),
}


def sign_of_acting(path: str, operation_id: str, summary: str, answers_created: bool) -> str | None:
    """Most of these verbs are nouns too, so a word that says it reads outweighs a later one."""
    if answers_created:
        return "it answers 201"
    opening = "".join(words(re.sub(r"</?\w+>", "", summary[:200]))[:1])
    named = words(operation_id[:200])
    forms = {opening, opening.removesuffix("s"), opening.removesuffix("es")}
    if forms & _READS:
        return None
    # Some summaries are only the resource's name, such as "Refunds" or "Transfer details".
    if (
        forms & _ACTS
        and _READS.isdisjoint(named[1:])
        and (len(summary.split()) > 1 or opening in _ACTS)
    ):
        return f'its summary starts with "{opening}"'
    last = re.split(r"[/.:]", re.sub(r"[?#].*|\.(json|xml)$", "", path[-200:]).rstrip("/"))[-1]
    ending = [] if "{" in last else words(last)
    # A generated id starts with the method, whatever the call does.
    if not _READS.isdisjoint((*named[1:], *ending)):
        return None
    if ending and ending[0] in _ACTS and not (ending[1:] and ending[-1].endswith("s")):
        return f'its path says "{ending[0]}"'
    is_generated = named[:1] == ["get"]
    verb = None if is_generated else next((each for each in named[:2] if each in _ACTS), None)
    return verb and f'its id says "{verb}"'
