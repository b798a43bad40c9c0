# The entry point that the gateway calls: one evaluation decides a whole batch.
package gateway.batch

# Each item is a list of one decision, or an empty list where the decision is undefined.
decisions := [found |
	some call in input
	found := [decision | decision := data.effects.decision with input as call]
]
