package effects_test

import data.effects

grant := {"id": "g1", "action": "*", "max": {}, "approve_over": {}, "fields": []}

decide(tool, grants, body) := decision if {
	decision := effects.decision with input as {
		"phase": "admit",
		"caller": {"name": "bot"},
		"tool": tool,
		"action": concat(".", [tool, "post"]),
		"grants": grants,
		"request": {"query": {}, "body": body},
	}
}

test_listed_domains_pass if {
	every body in [{"to": "a@example.com"}, {"to": ["a@Example.ORG"], "cc": [], "text": "hi"}] {
		decide("mail", [grant], body) == {"allow": true, "grant": "g1"}
	}
}

test_anything_else_is_refused if {
	every body in [
		null,
		{},
		{"to": []},
		{"to": "a@example.net"},
		{"to": "a@example.com.example.net"},
		{"to": "a@example.net, b@example.com"},
		{"to": ["a@example.com", {"email": "b@example.net"}]},
		{"to": "a@example.com", "BCC": "b@example.net"},
		{"to": "a@example.com", "cc": {"email": "b@example.net"}},
	] {
		decide("mail", [grant], body).rule == "recipient_domain"
	}
}

test_other_tools_are_left_to_the_grants if {
	decide("crm", [grant], {"to": "a@example.net"}).allow
}

test_a_listed_domain_never_replaces_a_grant if {
	decide("mail", [], {"to": "a@example.com"}).rule == "no_grant"
}
