#!/bin/sh
# Writes .env beside this file, with new passwords and signing keys. It never replaces one.
set -euC
cd "$(dirname "$0")"
if [ -e .env ]; then
    echo "$PWD/.env exists, and was left as it is: the database knows its passwords and keys." >&2
    exit 1
fi
lines=
for name in POSTGRES_PASSWORD OWNER_PASSWORD GATEWAY_PASSWORD TOOLS_PASSWORD METRICS_TOKEN; do
    value=$(openssl rand -hex 24)
    lines="$lines$name=$value
"
done
for name in CHECKPOINT_KEY TICKET_KEY; do
    value=$(openssl genpkey -algorithm ed25519)
    lines="$lines$name=\"$value\"
"
done
umask 077
printf %s "$lines" > .env
echo "Wrote $PWD/.env. Back it up with the database." >&2
