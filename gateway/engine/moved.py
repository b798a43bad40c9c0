"""Whether an edit of the configuration has left a stored call behind."""

from gateway.config.tools import BaseTool
from gateway.model.effect import Effect
from gateway.model.messages import Request
from gateway.model.request.stored import stored_content


def to_another_address(tool: BaseTool, effect: Effect) -> bool:
    """That may be another system, which knows nothing of earlier attempts."""
    return tool.terms[None].destination != effect.terms.destination


def to_another_action(tool: BaseTool, effect: Effect, request: Request) -> bool:
    """Other grants decide it then, and it was not held to those."""
    name = tool.find_operation(request, stored_content(request, effect.terms))
    action = f"{effect.tool}.{name or request.method.lower()}"
    return name != effect.operation if effect.terms.undo else action != effect.action
