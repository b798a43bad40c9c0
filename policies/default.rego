# The default policy: a call is allowed when one of its caller's live grants covers it.
package effects

decision := data.gateway.grants.decision
