package effects_test

import data.effects

grant := {"id": "g1", "action": "*", "max": {}, "approve_over": {}, "fields": []}

decide(operation, grants, body) := decision if {
	decision := effects.decision with input as {
		"phase": "admit",
		"caller": {"name": "bot"},
		"operation": operation,
		"action": concat(".", ["shop", operation]),
		"grants": grants,
		"request": {"query": {}, "body": body},
	}
}

test_a_small_refund_passes if {
	decide("refund", [grant], {"amount": 200}) == {"allow": true, "grant": "g1"}
}

test_a_large_refund_needs_approval if {
	every amount in [200.01, 1000] {
		decision := decide("refund", [grant], {"amount": amount})
		decision == {"allow": true, "grant": "g1", "approval_required": true, "rule": "large_refund"}
	}
}

test_any_other_refund_is_refused if {
	every body in [
		{"amount": 1000.01}, {"amount": -1}, {"amount": null}, {"amount": "5"}, {}, null,
		{"amount": 5, "Amount": 5000},
	] {
		decide("refund", [grant], body).rule == "refund_ceiling"
	}
}

test_other_operations_are_left_to_the_grants if {
	decide("charge", [grant], {"amount": 5000}).allow
}

test_a_small_amount_never_replaces_a_grant if {
	decide("refund", [], {"amount": 5}).rule == "no_grant"
}
