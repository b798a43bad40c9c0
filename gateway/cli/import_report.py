"""What `init --openapi` and `tools import` say of an import."""

from collections import Counter

from gateway.cli import common
from gateway.importer.config_file import Addition
from gateway.importer.plan import Finding, Verdict


def line(finding: Finding) -> str:
    named = f"{finding.name}: {finding.match}" if finding.name else finding.match
    note = finding.note and f"\n{'':13}{common.plain(finding.note)}"
    return f"{finding.verdict:13}{common.plain(named[:300])}{note}"


def summary(tool: str, addition: Addition) -> str:
    counts = Counter(each.verdict for each in addition.plan.findings)
    parts = [f"{counts[Verdict.NEW]:,} new"]
    parts += [f"{len(present):,} there already"] if (present := addition.plan.present) else []
    parts += [f"{counts[each]:,} {each}" for each in list(Verdict)[1:] if counts[each]]
    # An operator must see where the credential will go, since a description chose that.
    place = f" at {addition.url}" if addition.url else ""
    return f"Operations of {tool}{place}: {', '.join(parts)}."


def consequences(tool: str, addition: Addition) -> list[str]:
    said = []
    if addition.moved:
        earlier, server = addition.moved
        how = f"has moved from {earlier} to" if earlier else "is not the tool's url, but"
        keep = f" To keep that, delete the lines `### server of {tool}`." if earlier else ""
        told = f"The description's server {how} {server}. Calls go to `url` until you edit it."
        said.append(f"warning: {common.plain(told)}{keep}")
    if addition.plan.new:
        said.append(
            f"A grant on {tool}.* covers the new operations. `effect-gateway check --database` "
            "names the grants that lose calls to them."
        )
    if addition.plan.new and addition.allows_unmatched:
        said.append(
            f"Their calls were actions such as {tool}.post, whose grants and limits no longer "
            'apply to them. To refuse every other write, set unmatched = "deny".'
        )
    return said
