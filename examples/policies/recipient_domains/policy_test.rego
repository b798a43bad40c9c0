package effects_test

import data.effects

grant := {"id": "g1", "action": "*", "max": {}, "approve_over": {}, "fields": []}

decide(tool, grants, body) := decide_on("application/json", tool, grants, body)

decide_on(media_type, tool, grants, body) := decision if {
	decision := effects.decision with input as {
		"phase": "admit",
		"caller": {"name": "bot"},
		"tool": tool,
		"action": concat(".", [tool, "post"]),
		"grants": grants,
		"request": {"query": {}, "media_type": media_type, "body": body},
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

test_a_form_is_refused_since_its_names_have_other_spellings if {
	form := {"to": "a@example.com", "cc[]": "b@example.net"}
	decide_on("application/x-www-form-urlencoded", "mail", [grant], form).rule == "recipient_domain"
}

test_without_a_list_nothing_passes if {
	decision := decide("mail", [grant], {"to": "a@example.com"}) with data.allowed_domains as null
	decision.rule == "recipient_domain"
}
