"""The first schema."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None

SCHEMA = "effect_gateway"


def upgrade() -> None:
    op.create_table(
        "callers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.CheckConstraint(
            "role IN ('agent', 'approver', 'auditor', 'operator')", name="callers_role"
        ),
        sa.PrimaryKeyConstraint("name", name=op.f("callers_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "effects",
        sa.Column("id", sa.Uuid(as_uuid=False), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("deadline", sa.DateTime(timezone=True), nullable=True),
        sa.Column("first_sent_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("first_attempt", sa.Integer(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("heard", sa.Integer(), nullable=False),
        sa.Column("permit", sa.Integer(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("request_revision", sa.Integer(), nullable=True),
        sa.Column("answer_revision", sa.Integer(), nullable=True),
        sa.Column("upstream_key", sa.Uuid(as_uuid=False), nullable=True),
        sa.Column("owner", sa.Uuid(as_uuid=False), nullable=True),
        sa.Column("doubt", sa.Boolean(), nullable=False),
        sa.Column("conflict", sa.Boolean(), nullable=False),
        sa.Column("erased", sa.Boolean(), nullable=False),
        sa.Column("key_digest", sa.LargeBinary(), nullable=False),
        sa.Column("alias", sa.LargeBinary(), nullable=True),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=True),
        sa.Column("salt", sa.LargeBinary(), nullable=True),
        sa.Column("claims", sa.LargeBinary(), nullable=True),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=True),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("subject", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("grounds", sa.Text(), nullable=True),
        sa.Column("credential_id", sa.Text(), nullable=True),
        sa.Column("grant_id", sa.Text(), nullable=True),
        sa.Column("trace_id", sa.Text(), nullable=True),
        sa.Column("terms", postgresql.JSONB(), nullable=False),
        sa.Column("charges", postgresql.JSONB(), nullable=False),
        sa.Column("approval", postgresql.JSONB(), nullable=True),
        sa.CheckConstraint(
            "state <> 'running' OR (owner IS NOT NULL AND deadline IS NOT NULL)",
            name="effects_running_is_owned",
        ),
        sa.CheckConstraint(
            "state = 'running' OR doubt = (state = 'in_doubt')", name="effects_doubt"
        ),
        sa.CheckConstraint(
            "state IN ('pending', 'running', 'suspended', 'succeeded', 'failed', 'released', "
            "'in_doubt', 'cancelled')",
            name="effects_state",
        ),
        sa.CheckConstraint(
            "NOT erased OR (key IS NULL AND subject IS NULL)", name="effects_erased"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("effects_pkey")),
        sa.UniqueConstraint("key_digest", name="effects_one_per_key"),
        schema=SCHEMA,
    )
    op.create_index(
        "effects_by_alias",
        "effects",
        ["alias"],
        schema=SCHEMA,
        postgresql_where=sa.text("alias IS NOT NULL"),
    )
    op.create_index("effects_by_caller", "effects", ["caller", "id"], schema=SCHEMA)
    op.create_index(
        "effects_by_subject",
        "effects",
        ["subject", "id"],
        schema=SCHEMA,
        postgresql_where=sa.text("subject IS NOT NULL"),
    )
    op.create_index(
        "effects_due",
        "effects",
        ["due_at"],
        schema=SCHEMA,
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        "effects_in_conflict",
        "effects",
        ["id"],
        schema=SCHEMA,
        postgresql_where=sa.text("conflict"),
    )
    op.create_index(
        "effects_retained",
        "effects",
        ["tool", "updated_at"],
        schema=SCHEMA,
        postgresql_where=sa.text(
            "NOT erased AND state IN ('succeeded', 'failed', 'released', 'cancelled')"
        ),
    )
    op.create_index(
        "effects_running",
        "effects",
        ["id"],
        schema=SCHEMA,
        postgresql_where=sa.text("state = 'running'"),
    )
    op.create_index(
        "effects_waiting",
        "effects",
        ["id"],
        schema=SCHEMA,
        postgresql_where=sa.text("state IN ('pending', 'in_doubt')"),
    )
    op.create_table(
        "meters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("used", sa.Numeric(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("meters_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "operation_keys",
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("fields", postgresql.JSONB(), nullable=False),
        sa.PrimaryKeyConstraint("action", name=op.f("operation_keys_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "owners",
        sa.Column("id", sa.Uuid(as_uuid=False), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("lease_until", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("owners_pkey")),
        schema=SCHEMA,
    )
    op.create_index(
        "owners_live", "owners", ["id"], schema=SCHEMA, postgresql_where=sa.text("ended_at IS NULL")
    )
    op.create_table(
        "paused_tools",
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("paused_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("tool", name=op.f("paused_tools_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "payloads",
        sa.Column("effect_id", sa.Uuid(as_uuid=False), nullable=False),
        sa.Column("revision", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("message", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("effect_id", "revision", name=op.f("payloads_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "policies",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("bundle", sa.LargeBinary(), nullable=False),
        sa.Column("activated_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("policies_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "receipts",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=True), nullable=False),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
        sa.Column("authority_version", sa.BigInteger(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=True),
        sa.Column("effect_id", sa.Uuid(as_uuid=False), nullable=True),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=True),
        sa.Column("tool", sa.Text(), nullable=True),
        sa.Column("facts", postgresql.JSONB(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("receipts_pkey")),
        schema=SCHEMA,
    )
    op.create_index(
        "receipts_by_effect",
        "receipts",
        ["effect_id"],
        schema=SCHEMA,
        postgresql_where=sa.text("effect_id IS NOT NULL"),
    )
    op.create_table(
        "ticket_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("public_key", sa.Text(), nullable=False),
        sa.Column("added_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("retired_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("ticket_keys_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "credentials",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("token_digest", sa.LargeBinary(), nullable=False),
        sa.Column("issuer", sa.Text(), nullable=True),
        sa.Column("subject", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(
            ["caller"], ["effect_gateway.callers.name"], name=op.f("credentials_caller_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("credentials_pkey")),
        sa.UniqueConstraint("token_digest", name="credentials_token"),
        schema=SCHEMA,
    )
    op.create_index("credentials_by_caller", "credentials", ["caller"], schema=SCHEMA)
    op.create_table(
        "gateway",
        sa.Column("singleton", sa.Boolean(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("authority_version", sa.BigInteger(), nullable=False),
        sa.Column("policy_digest", sa.Text(), nullable=True),
        sa.CheckConstraint("singleton", name="gateway_has_one_row"),
        sa.ForeignKeyConstraint(
            ["policy_digest"],
            ["effect_gateway.policies.digest"],
            name=op.f("gateway_policy_digest_fkey"),
        ),
        sa.PrimaryKeyConstraint("singleton", name=op.f("gateway_pkey")),
        schema=SCHEMA,
    )
    op.create_table(
        "grants",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("max", postgresql.JSONB(), nullable=False),
        sa.Column("approve_over", postgresql.JSONB(), nullable=False),
        sa.Column("budgets", postgresql.JSONB(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(
            ["caller"], ["effect_gateway.callers.name"], name=op.f("grants_caller_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("grants_pkey")),
        schema=SCHEMA,
    )
    op.create_index(
        "grants_live",
        "grants",
        ["caller"],
        schema=SCHEMA,
        postgresql_where=sa.text("revoked_at IS NULL"),
    )
    op.execute(
        "INSERT INTO effect_gateway.gateway (singleton, name, authority_version) "
        "VALUES (true, 'gateway-' || left(gen_random_uuid()::text, 13), 0)"
    )
