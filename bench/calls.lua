-- wrk's script. Its arguments: files with the body, with tokens and for the answers; and then
-- "fresh" and a prefix for new keys, or "replay" and a file of spent keys.

local function lines(path)
  local found = {}
  for line in io.lines(path) do
    found[#found + 1] = line
  end
  return found
end

function init(args)
  body, tokens, answers, sent = lines(args[1])[1], lines(args[2]), assert(io.open(args[3], "w")), 0
  holds_key = body:find("$KEY", 1, true)
  if args[4] == "fresh" then
    prefix = args[5]
  else
    spent = lines(args[5])
  end
end

function request()
  sent = sent + 1
  local key = spent and spent[sent % #spent + 1] or prefix .. sent
  -- The gateway hides the caller's key from the tool, which needs it for its ledger.
  wrk.headers["Idempotency-Key"], wrk.headers["X-Key"] = key, key
  if #tokens > 0 then
    wrk.headers["Authorization"] = "Bearer " .. tokens[sent % #tokens + 1]
  end
  return wrk.format("POST", nil, wrk.headers, holds_key and (body:gsub("%$KEY", key)) or body)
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
