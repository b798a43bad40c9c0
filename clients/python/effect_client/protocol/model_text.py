"""What a model is told in place of an error. Only NOT_DONE leaves it free to try again."""

DONE = (
    "Already done: this action, or an earlier version of it, was carried out, but its result is "
    "not available. Do not repeat it."
)
PARTLY_DONE = (
    "Partly done: some of this action was carried out, and the rest may not have been. Do not "
    "repeat it. Tell the user that it must be checked."
)
UNDONE = (
    "Undone: this action, or an earlier version of it, was carried out and then taken back on "
    "purpose, so it no longer stands. Do not repeat it. Tell the user that it was undone."
)
CALLED_OFF = (
    "Called off: this action is to be taken back, but some of it may still stand. Do not repeat "
    "it. Tell the user that it must be checked."
)
WAITING = (
    "Waiting for approval: this action will be carried out if a person approves it. Do not repeat "
    "it. Tell the user that it is waiting."
)
UNKNOWN = (
    "Outcome unknown: this action may or may not have happened. Do not repeat it, since that "
    "could do it twice. Tell the user that it must be checked."
)
# After a tool's own words, which may well ask for another try.
STILL_UNKNOWN = "That does not show whether it happened, so do not repeat it."
UNFINISHED = (
    "Not finished: this action may be under way. Do not start it anew, since that could do it "
    "twice."
)
NOT_SENT = (
    "Not sent: this action was not carried out, because a different one already holds its key. Do "
    "not repeat it, or alter it to get round that. Tell the user."
)
REFUSED = "Refused: the tool turned down this action, or an earlier version of it."
NOT_DONE = "Not done:"

NO_REPEAT = (DONE, PARTLY_DONE, UNDONE, CALLED_OFF, WAITING, UNKNOWN, UNFINISHED, NOT_SENT)


def from_failure(message: str) -> str:
    """For a step that failed. One that timed out or died may have had its effect too."""
    ours = message.startswith((*NO_REPEAT, NOT_DONE))
    return message if ours else UNKNOWN
