"""The steps from what the database holds to what a file says. It does no I/O."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime

from gateway.admin import subject_links
from gateway.admin.apply.file import CallerEntry, CallersFile, Mistake, refusal
from gateway.admin.apply.state import State
from gateway.admin.subject_links import Subject
from gateway.config.settings import Config
from gateway.model import grant_text, patterns
from gateway.model.call import Identity, Role
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Caller, Grant
from gateway.model.problems import Code, Problem, shown
from gateway.store.subject_links import SubjectLink

# A revoked name is gone for good, so a file that was cut short must not take many with it.
_FEW_CALLERS = 10


@dataclass(frozen=True, slots=True)
class Regrouping:
    caller: Caller
    groups: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Step:
    caller: str
    # A part of the file is added. A stored caller, link or grant is ended.
    what: CallerEntry | Subject | GrantTerms | Regrouping | Caller | SubjectLink | Grant
    line: int | None = None


class Plan:
    """Raises a Problem if the file cannot be applied."""

    def __init__(
        self, config: Config, file: CallersFile, state: State, prune: bool, by: Identity | None
    ) -> None:
        self.file, self.state, self._config, self._prune = file, state, config, prune
        self._wanted: list[Step] = []
        self._unwanted: list[Step] = []
        self._mistakes: list[Mistake] = []
        self._expiries: list[datetime] = []
        self.expired: list[tuple[int, GrantTerms]] = []  # the file's, with their lines
        for name, entry in file.callers.items():
            self._compare_caller(name, entry)
            self._compare_grants(name, entry)
        self._compare_subjects()
        self._unwanted += [
            Step(name, state.callers[name]) for name in state.grants if name not in file.callers
        ]
        if self._mistakes:
            raise refusal(Code.CONFLICT, file.name, self._mistakes)
        if prune:
            self._check_pruning(by)
        # An edited grant ends before its successor begins, or its limits would go on binding.
        self.steps = [*self._unwanted, *self._wanted] if prune else self._wanted
        self.kept = [] if prune else self._unwanted

    def holds(self, version: int, now: datetime) -> bool:
        """Whether planning again would give the same steps."""
        return version == self.state.version and all(now < time for time in self._expiries)

    def _line(self, *place: str | int) -> int:
        return self.file.lines.of("callers", *place)

    def _compare_caller(self, name: str, entry: CallerEntry) -> None:
        if (caller := self.state.callers.get(name)) is None:
            self._wanted.append(Step(name, entry, self._line(name)))
        elif caller.revoked_at is not None:
            fix = "a name is never reused. Delete it from the file, or choose another name."
            self._mistakes.append((self._line(name), f"The caller {name} was revoked, and {fix}"))
        elif caller.role is not entry.role:
            text = (
                f"The caller {name} has the role {caller.role}, and cannot change to {entry.role}. "
                f'Write role = "{caller.role}", or add a caller with another name.'
            )
            self._mistakes.append((self._line(name, "role"), text))
        elif (groups := entry.groups or ()) != tuple(sorted(caller.groups)):
            steps = self._unwanted if entry.groups is None else self._wanted
            steps.append(Step(name, Regrouping(caller, groups), self._line(name, "groups")))

    def _compare_grants(self, name: str, entry: CallerEntry) -> None:
        now = self.state.now
        wanted: dict[Hashable, tuple[int, GrantTerms]] = {}
        line_of_pattern: dict[str, int] = {}
        for index, terms in enumerate(entry.grants):
            line = self._line(name, "grants", index)
            line_of_pattern.setdefault(patterns.canonical(terms.action), line)
            if terms.expires_at is not None and terms.expires_at <= now:
                self.expired.append((line, terms))
                continue
            wanted.setdefault(terms.meaning, (line, terms))
            if terms.expires_at is not None:
                self._expiries.append(terms.expires_at)
                if terms.expires_at - now > grant_text.MAX_DURATION:
                    line = self._line(name, "grants", index, "expires")
                    self._mistakes.append((line, "An expiry must lie within 100 years."))
        present = set()
        for grant in (each for each in self.state.grants.get(name, ()) if each.live(now)):
            if not grant.unreadable and (meaning := GrantTerms.of(grant).meaning) in wanted:
                present.add(meaning)
                continue
            self._unwanted.append(Step(name, grant))
            if grant.pattern in line_of_pattern and not self._prune:
                text = (
                    f"{name} has {grant.id} for {grant.action} on other terms, and calls could go "
                    "on using it. Add --prune to replace it, or revoke that grant first."
                )
                self._mistakes.append((line_of_pattern[grant.pattern], text))
        self._wanted += [
            Step(name, terms, line) for key, (line, terms) in wanted.items() if key not in present
        ]

    def _compare_subjects(self) -> None:
        links = {Subject(link.issuer, link.subject): link for link in self.state.links}
        wanted: dict[Subject, str] = {}
        for name, entry in self.file.callers.items():
            for index, given in enumerate(entry.subjects):
                who = Subject(subject_links.issuer_url(self._config, given.issuer), given.subject)
                line = self._line(name, "subjects", index)
                try:
                    if who in wanted:
                        raise Problem(Code.CONFLICT, f"{wanted[who]} has this subject already.")
                    wanted[who] = name
                    self._link(name, who, links.get(who), line)
                except Problem as problem:
                    self._mistakes.append((line, problem.detail))
        self._unwanted += [
            Step(link.caller, link)
            for who, link in links.items()
            if (who in wanted or link.caller in self.file.callers)
            and wanted.get(who) != link.caller
        ]

    def _link(self, name: str, who: Subject, held: SubjectLink | None, line: int) -> None:
        if held is not None and held.caller == name:
            return
        subject_links.check_configured(self._config, who.issuer)
        if held is not None and not self._prune:
            raise Problem(
                Code.CONFLICT,
                f"The subject {shown(who.subject)} is linked to {held.caller}. Add --prune to "
                "move it, or unlink it first.",
            )
        self._wanted.append(Step(name, who, line))

    def _check_pruning(self, by: Identity | None) -> None:
        ended = [step.what for step in self._unwanted]
        lost = {each.name for each in ended if isinstance(each, Caller)}
        unlinked = {each.id for each in ended if isinstance(each, SubjectLink)}
        stay = len(self.state.grants) - len(lost)
        if lost and (not stay or len(lost) > max(stay, _FEW_CALLERS)):
            raise Problem(
                Code.CONFLICT,
                f"{self.file.name} lacks {len(lost)} of the {len(self.state.grants)} live callers, "
                "and --prune would revoke them for good. Nothing was changed. If it is the right "
                "file, take them out in several steps, or use `callers revoke`.",
            )
        is_operator = by is not None and self.state.callers[by.caller].role is Role.OPERATOR
        if by and is_operator and (by.caller in lost or by.credential_id in unlinked):
            raise Problem(
                Code.CONFLICT,
                f"Pruning would end your own access as {by.caller}. Nothing was changed. Add "
                "that caller and its subjects to the file, or let another operator apply it.",
            )
