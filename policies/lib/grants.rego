# Deciding by grants. Every rule is positive, so whatever is missing or malformed denies.
package gateway.grants

decision := {"allow": true, "grant": covering[0].id} if {
	count(covering) > 0
} else := {"allow": false, "rule": "limit", "reason": concat(" ", breaches)} if {
	count(matching) > 0
} else := {"allow": false, "rule": "no_grant", "reason": reason} if {
	reason := concat("", ["No live grant lets ", input.caller.name, " call ", input.action, "."])
} else := {"allow": false, "rule": "no_grant"}

# Grants arrive oldest first, and these lists keep that order.
matching := [grant |
	some grant in input.grants
	matches(grant.action)
]

covering := [grant |
	some grant in matching
	every field, limit in grant.max {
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
within(field, limit) if {
	value := input.numbers[field]
	is_number(value)
	value >= 0
	value <= limit
}

breaches := [breach(grant, field, limit) |
	some grant in matching
	some field, limit in grant.max
	not within(field, limit)
]

breach(grant, field, limit) := concat("", [
	"Grant ", grant.id, " allows ", field, " from 0 to ", json.marshal(limit), ", and ",
	given(field), ".",
])

given(field) := concat("", ["this call has ", json.marshal(value)]) if {
	value := input.numbers[field]
} else := "in this call it is missing, given twice or not a number"
