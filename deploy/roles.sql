-- The gateway's three logins. Run this once with psql, as an administrator, in the database that
-- the gateway will use. The passwords come from the environment. Then, as effect_owner:
--   effect-gateway migrate --gateway-role effect_gateway --tools-role effect_tools
\set ON_ERROR_STOP on
\getenv owner_password OWNER_PASSWORD
\getenv gateway_password GATEWAY_PASSWORD
\getenv tools_password TOOLS_PASSWORD

BEGIN;
CREATE ROLE effect_owner LOGIN PASSWORD :'owner_password';      -- migrations and restores
CREATE ROLE effect_gateway LOGIN PASSWORD :'gateway_password';  -- replicas and commands
CREATE ROLE effect_tools LOGIN PASSWORD :'tools_password';      -- the statements of SQL tools
-- An administrator who is no superuser can give a schema only to a role that it belongs to.
-- It is named, because the keyword for the current user crashes some servers here.
SELECT current_user AS administrator \gset
GRANT effect_owner TO :"administrator";
CREATE SCHEMA effect_gateway AUTHORIZATION effect_owner;
COMMIT;
