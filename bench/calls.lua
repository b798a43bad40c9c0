-- wrk's script. Its arguments: the body, a file for the answers, and then "fresh" and a prefix
-- for new keys, or "replay" and a file of spent keys.

function init(args)
  body, answers, sent = args[1], assert(io.open(args[2], "w")), 0
  if args[3] == "fresh" then
    prefix = args[4]
  else
    spent = {}
    for key in io.lines(args[4]) do
      spent[#spent + 1] = key
    end
  end
end

function request()
  sent = sent + 1
  local key = spent and spent[sent % #spent + 1] or prefix .. sent
  -- The gateway hides the caller's key from the tool, which needs it for its ledger.
  wrk.headers["Idempotency-Key"], wrk.headers["X-Key"] = key, key
  return wrk.format("POST", nil, wrk.headers, body)
end

function response(status, headers, text)
  local state, replayed = headers["effect-state"] or "-", headers["idempotent-replayed"] or "false"
  answers:write(status, " ", state, " ", replayed, " ", text, "\n")
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"calls": %d, "us": %d, "p50_us": %d, "p99_us": %d, "errors": %d}',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.timeout
  ))
end
