package effects_test

import data.effects

grant(id, action, limits) := {
	"id": id,
	"action": action,
	"max": limits,
	"approve_over": {},
	"fields": [field | some field, _ in limits],
}

call(action, grants, numbers) := {
	"phase": "admit",
	"caller": {"name": "bot", "role": "agent"},
	"action": action,
	"grants": grants,
	"numbers": numbers,
}

decide(action, grants, numbers) := decision if {
	decision := effects.decision with input as call(action, grants, numbers)
}

capped := [grant("g1", "pay.refund", {"body.amount": 100})]

test_no_grant_denies if {
	decision := decide("crm.post", [], {})
	decision == {"allow": false, "rule": "no_grant", "reason": "No live grant lets bot call crm.post."}
}

test_empty_input_denies if {
	effects.decision.allow == false with input as {}
}

test_globs_that_match if {
	every pattern in ["crm.post", "crm.*", "*", "*.post", "c*m.p*", "crm.post*"] {
		decide("crm.post", [grant("g1", pattern, {})], {}).grant == "g1"
	}
}

test_globs_that_do_not if {
	every pattern in ["crm.pos", "crm2.*", "*.get", "CRM.*", "rm.*", "crm.post.*"] {
		decide("crm.post", [grant("g1", pattern, {})], {}).allow == false
	}
}

test_amounts_up_to_the_limit_pass if {
	every amount in [0, 99.99, 100] {
		decide("pay.refund", capped, {"body.amount": amount}).allow == true
	}
}

test_other_amounts_are_denied if {
	every amount in [100.01, -1, null, "5", [5], true, {}] {
		decide("pay.refund", capped, {"body.amount": amount}).rule == "limit"
	}
}

test_a_missing_amount_is_denied if {
	contains(decide("pay.refund", capped, {}).reason, "missing")
}

test_a_denial_names_the_limit if {
	reason := decide("pay.refund", capped, {"body.amount": 250}).reason
	reason == "Grant g1 allows body.amount from 0 to 100, and this call has 250."
}

test_every_limit_of_a_grant_must_hold if {
	grants := [grant("g1", "*", {"body.a": 1, "body.b": 1})]
	decide("pay.refund", grants, {"body.a": 1, "body.b": 2}).allow == false
}

test_the_oldest_covering_grant_is_named if {
	grants := array.concat(capped, [grant("g2", "pay.refund", {}), grant("g3", "pay.refund", {})])
	decide("pay.refund", grants, {"body.amount": 5}).grant == "g1"
	decide("pay.refund", grants, {"body.amount": 500}).grant == "g2"
}

test_a_grant_that_a_narrower_one_overrides_allows_nothing if {
	broad := object.union(grant("g0", "pay.*", {}), {"overridden": true})
	grants := array.concat([broad], capped)
	decide("pay.refund", grants, {"body.amount": 5}).grant == "g1"
	decide("pay.refund", grants, {"body.amount": 500}).rule == "limit"
}

test_a_batch_keeps_its_order if {
	calls := [call("pay.refund", capped, {"body.amount": amount}) | some amount in [500, 5]]
	decisions := data.gateway.batch.decisions with input as calls
	[found[0].allow | some found in decisions] == [false, true]
}

supervised := object.union(grant("g1", "pay.*", {}), {
	"approve_over": {"body.amount": 100},
	"fields": ["body.amount"],
})

test_approval_is_needed_only_over_the_threshold if {
	decide("pay.refund", [supervised], {"body.amount": 100}) == {"allow": true, "grant": "g1"}
	decide("pay.refund", [supervised], {"body.amount": 100.01}) == {
		"allow": true,
		"approval_required": true,
		"grant": "g1",
		"rule": "approve_over",
		"reason": "Grant g1 needs approval for body.amount over 100, and this call has 100.01.",
	}
}

test_a_grant_that_needs_no_approval_comes_before_an_older_one if {
	decision := decide("pay.refund", [supervised, grant("g2", "pay.*", {})], {"body.amount": 500})
	decision == {"allow": true, "grant": "g2"}
}

test_a_threshold_or_budget_denies_a_call_without_its_field if {
	every numbers in [{}, {"body.amount": -1}, {"body.amount": null}] {
		decision := decide("pay.refund", [supervised], numbers)
		decision.allow == false
		startswith(decision.reason, "Grant g1 needs body.amount as a number from 0")
	}
}
