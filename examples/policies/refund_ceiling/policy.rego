# Whatever a grant says, no operation named `refund` goes over the ceiling, and a large one needs
# approval. The amount is `amount` in a JSON body.
package effects

ceiling := 1000

approve_over := 200

granted := data.gateway.grants.decision

decision := granted if {
	not judged
} else := granted if {
	amount <= approve_over
} else := object.union(granted, {"approval_required": true, "rule": "large_refund"}) if {
	amount <= ceiling
} else := {
	"allow": false,
	"rule": "refund_ceiling",
	"reason": sprintf("A refund needs one `amount`, as a JSON number from 0 to %d.", [ceiling]),
}

judged if {
	granted.allow
	input.operation == "refund"
	input.phase != "list"
}

# Undefined unless it is sound. In Rego, null and a negative number are both below any ceiling.
amount := value if {
	value := input.request.body.amount
	is_number(value)
	value >= 0

	# Some tools would read `Amount`, or the query's, instead.
	count([name | some name, _ in input.request.body; lower(name) == "amount"]) == 1
	input.request.query == {}
}
