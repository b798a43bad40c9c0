# Deciding by grants. Every rule is positive, so whatever is missing or malformed denies.
#
# It says whether a grant allows the call. The gateway then holds what any policy allows to the
# limits of every grant that decides, overlapping and ended ones included.
package gateway.grants

decision := {"allow": true, "grant": unaided[0].id} if {
	count(unaided) > 0
} else := {"allow": true, "grant": matching[0].id} if {
	# A listing has no arguments to hold to the limits.
	input.phase == "list"
	count(matching) > 0
} else := needs_approval(covering[0]) if {
	count(covering) > 0
} else := {"allow": false, "rule": "limit", "reason": concat(" ", breaches)} if {
	count(matching) > 0
} else := {"allow": false, "rule": "no_grant", "reason": reason} if {
	reason := concat("", ["No live grant lets ", input.caller.name, " call ", input.action, "."])
} else := {"allow": false, "rule": "no_grant"}

# Grants arrive oldest first, and these lists keep that order.
matching := [grant |
	some grant in input.grants
	not grant.overridden
	matches(grant.action)
]

covering := [grant |
	some grant in matching
	every field, limit in grant.max {
		within(field, limit)
	}
	every field in grant.fields {
		amount(field) >= 0
	}
]

unaided := [grant |
	some grant in covering
	every field, limit in grant.approve_over {
		within(field, limit)
	}
]

# The first two cases only spare compiling a glob, which is slow.
matches(pattern) if {
	pattern == input.action
} else if {
	endswith(pattern, "*")
	startswith(input.action, trim_suffix(pattern, "*"))
} else if {
	contains(trim_suffix(pattern, "*"), "*")
	glob.match(pattern, null, input.action)
}

# `input.numbers` holds a field only if the request gives it once, as a number.
amount(field) := value if {
	value := input.numbers[field]
	is_number(value)
	value >= 0
}

within(field, limit) if amount(field) <= limit

needs_approval(grant) := {
	"allow": true,
	"approval_required": true,
	"grant": grant.id,
	"rule": "approve_over",
	"reason": concat(" ", [concat("", [
		"Grant ", grant.id, " needs approval for ", field, " over ", json.marshal(limit), ", and ",
		given(field), ".",
	]) |
		some field, limit in grant.approve_over
		not within(field, limit)
	]),
}

breaches := array.concat(
	[concat("", [
		"Grant ", grant.id, " allows ", field, " from 0 to ", json.marshal(limit), ", and ",
		given(field), ".",
	]) |
		some grant in matching
		some field, limit in grant.max
		not within(field, limit)
	],
	[concat("", ["Grant ", grant.id, " needs ", field, " as a number from 0, and ", given(field), "."]) |
		some grant in matching
		some field in grant.fields
		not field in object.keys(grant.max)
		not amount(field)
	],
)

given(field) := concat("", ["this call has ", json.marshal(value)]) if {
	value := input.numbers[field]
} else := "in this call it is missing, given twice or not a number"
