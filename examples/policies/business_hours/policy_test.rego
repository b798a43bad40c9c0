package effects_test

import data.effects

grant := {"id": "g1", "action": "crm.*", "max": {}, "approve_over": {}, "fields": []}

decide(phase, action, weekday, hour) := decision if {
	decision := effects.decision with input as {
		"phase": phase,
		"caller": {"name": "bot"},
		"action": action,
		"grants": [grant],
		"local_time": {"weekday": weekday, "hour": hour},
	}
}

test_business_hours_need_no_approval if {
	every hour in [9, 16] {
		decide("admit", "crm.post", "Friday", hour) == {"allow": true, "grant": "g1"}
	}
}

test_other_hours_do if {
	every time in [["Friday", 8], ["Friday", 17], ["Saturday", 12]] {
		decision := decide("admit", "crm.post", time[0], time[1])
		decision == {"allow": true, "grant": "g1", "approval_required": true, "rule": "business_hours"}
	}
}

test_an_answer_can_be_fetched_at_night if {
	decide("replay", "crm.post", "Sunday", 3) == {"allow": true, "grant": "g1"}
}

test_the_hour_never_replaces_a_grant if {
	every hour in [3, 12] {
		decide("admit", "bank.post", "Monday", hour).rule == "no_grant"
	}
}
