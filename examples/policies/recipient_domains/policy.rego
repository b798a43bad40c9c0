# The tool `mail` may write only to the domains in data.json. Activate the folder, to include it.
package effects

granted := data.gateway.grants.decision

decision := granted if {
	not sends_mail
} else := granted if {
	recipients_are_allowed
} else := granted if {
	not granted.allow
} else := {"allow": false, "rule": "recipient_domain", "reason": reason}

default reason := "The policy has no list of domains. An operator must activate it with data.json."

reason := concat("", [
	"Send JSON with `to`, and give each of to, cc and bcc as bare addresses at ",
	concat(" or ", data.allowed_domains), ".",
])

sends_mail if {
	input.tool == "mail"
	not input.phase in {"read", "list"}
}

# It says what is allowed, so a recipient in a shape that nobody foresaw is refused.
recipients_are_allowed if {
	input.request.media_type == "application/json"
	input.request.query == {}
	count(addresses(input.request.body.to)) > 0
	every name, value in input.request.body {
		member_is_allowed(lower(name), value)
	}
}

member_is_allowed(name, value) if {
	not name in {"to", "cc", "bcc"}
} else if {
	listed := addresses(value)
	every address in listed {
		regex.match(`^[A-Za-z0-9._+-]+@[A-Za-z0-9.-]+$`, address)
		lower(split(address, "@")[1]) in data.allowed_domains
	}
}

addresses(value) := value if is_array(value)

addresses(value) := [value] if is_string(value)
