"""A recall or its plan, as the API and `--json` show it."""

from pydantic import BaseModel, Field

from gateway.admin.views import Time
from gateway.model.recalls import Of, Verdict


class Left(BaseModel):
    """An effect that is not undone."""

    effect_id: str
    action: str | None
    verdict: Verdict
    why: str | None
    undo_id: str | None = None


class RecallView(BaseModel):
    id: str | None = Field(description="Null in a plan that has never been carried out.")
    of: Of
    name: str
    since: Time | None
    active: bool = Field(description="The gateway is going on with it.")
    counts: dict[Verdict, int]
    left: list[Left] = Field(description="Those that stand or may stand, a page at a time.")
    next: str | None = Field(default=None, description="Pass as `before` for the next page.")


class Planned(BaseModel):
    action: str | None
    verdict: Verdict
    why: str | None
    effects: int = 0


class Plan(RecallView):
    stops: str = Field(description="What is stopped first, in words.")
    by_action: list[Planned]
    warnings: list[str]
