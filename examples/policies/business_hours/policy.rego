# Outside business hours, an effect that its grant allows also needs a person's approval.
# The clock is that of `timezone` under [policy] in gateway.toml.
package effects

granted := data.gateway.grants.decision

open if {
	input.local_time.weekday in {"Monday", "Tuesday", "Wednesday", "Thursday", "Friday"}
	input.local_time.hour >= 9
	input.local_time.hour < 17
}

# Only a start waits. Reads, replays and a commit that is under way go on at any hour.
may_go_on if open

may_go_on if input.phase in {"read", "replay", "commit"}

decision := granted if {
	may_go_on
} else := object.union(granted, {"approval_required": true, "rule": "business_hours"}) if {
	granted.allow
} else := granted
