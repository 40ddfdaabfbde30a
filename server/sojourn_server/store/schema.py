"""The stored format."""

from sojourn_server.errors import StartupError

DATA = (
    *("events", "blobs", "blob_pieces", "memories", "authors", "tombstones", "worker_tools"),
    *("budgets", "budget_users", "user_bytes", "notifications"),
    *("ledger", "ledger_recent", "ledger_labels", "ledger_gaps", "tabs"),
)
"""Every other table is derived from these, or is about running servers and workers."""

_CALL = """tenant TEXT NOT NULL, time_ms {int64} NOT NULL, id {int64} NOT NULL,
    owner TEXT NOT NULL, session TEXT NOT NULL, agent TEXT NOT NULL, model TEXT NOT NULL,
    purpose TEXT NOT NULL, estimated INTEGER NOT NULL,
    input_tokens {int64} NOT NULL, output_tokens {int64} NOT NULL,
    cached_input_tokens {int64} NOT NULL, cache_write_tokens {int64} NOT NULL,
    reasoning_tokens {int64} NOT NULL, cost_nanos {int64} NOT NULL, priced INTEGER NOT NULL"""
_DAY = """day {int64} NOT NULL, agent TEXT NOT NULL, model TEXT NOT NULL, purpose TEXT NOT NULL,
    calls {int64} NOT NULL, estimated_calls {int64} NOT NULL, unpriced_calls {int64} NOT NULL,
    input_tokens {int64} NOT NULL, output_tokens {int64} NOT NULL,
    cached_input_tokens {int64} NOT NULL, cache_write_tokens {int64} NOT NULL,
    reasoning_tokens {int64} NOT NULL, estimated_tokens {int64} NOT NULL,
    priced_tokens {int64} NOT NULL, cost_nanos {int64} NOT NULL, last_ms {int64} NOT NULL"""

# Entry N takes a database from version N to N + 1, in one transaction. Released entries never
# change: append another. A dialect fills in {int64}, {bytes} and {clustered}.
MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE sessions (
            key {int64} PRIMARY KEY,
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            status INTEGER NOT NULL,
            needs_server INTEGER NOT NULL,
            has_loops INTEGER NOT NULL,
            due_ms {int64},
            changed_ms {int64} NOT NULL,
            is_workflow INTEGER NOT NULL,
            parent_id TEXT,
            UNIQUE (tenant, id)
        )""",
        "CREATE INDEX sessions_by_age ON sessions (tenant, key)",
        "CREATE INDEX sessions_by_status ON sessions (tenant, status, key)",
        "CREATE INDEX sessions_to_wake ON sessions (key) WHERE needs_server = 1",
        "CREATE INDEX sessions_with_loops ON sessions (tenant, key) WHERE has_loops = 1",
        "CREATE INDEX workflows ON sessions (tenant, key) WHERE is_workflow = 1",
        "CREATE INDEX children ON sessions (tenant, parent_id, key) WHERE parent_id IS NOT NULL",
        "CREATE INDEX sessions_by_due ON sessions (due_ms, key) WHERE due_ms IS NOT NULL",
        """CREATE TABLE labels (
            session {int64} NOT NULL,
            name TEXT NOT NULL,
            value TEXT NOT NULL,
            label {int64} NOT NULL,
            PRIMARY KEY (session, name)
        ) {clustered}""",
        "CREATE INDEX labels_by_value ON labels (label, session)",
        """CREATE TABLE events (
            session {int64} NOT NULL,
            seq {int64} NOT NULL,
            kind INTEGER NOT NULL,
            landmark {int64},
            command {int64},
            body {bytes} NOT NULL,
            UNIQUE (session, seq)
        )""",
        "CREATE INDEX landmarks ON events (session, kind, landmark) WHERE landmark IS NOT NULL",
        "CREATE INDEX commands ON events (session, command) WHERE command IS NOT NULL",
        "CREATE TABLE snapshots (session {int64} PRIMARY KEY, state {bytes} NOT NULL)",
        """CREATE TABLE blobs (
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            data {bytes} NOT NULL,
            PRIMARY KEY (tenant, id)
        )""",
        """CREATE TABLE blob_refs (
            session {int64} NOT NULL,
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            seq {int64} NOT NULL,
            PRIMARY KEY (session, id),
            FOREIGN KEY (tenant, id) REFERENCES blobs DEFERRABLE INITIALLY DEFERRED
        ) {clustered}""",
        "CREATE INDEX blob_users ON blob_refs (tenant, id)",
        """CREATE TABLE memories (
            key {int64} PRIMARY KEY,
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            scope TEXT NOT NULL,
            session {int64} NOT NULL,
            body {bytes} NOT NULL,
            UNIQUE (tenant, id)
        )""",
        "CREATE INDEX memories_by_scope ON memories (tenant, scope, key)",
        "CREATE INDEX memories_by_session ON memories (session)",
        """CREATE TABLE tombstones (
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            PRIMARY KEY (tenant, id)
        ) {clustered}""",
        "CREATE TABLE staged (session {int64} PRIMARY KEY, node {int64} NOT NULL)",
        """CREATE TABLE notices (
            session {int64} PRIMARY KEY,
            tenant TEXT NOT NULL,
            position {int64} NOT NULL
        )""",
        "CREATE INDEX notices_in_order ON notices (tenant, position, session)",
        """CREATE TABLE nodes (
            id {int64} PRIMARY KEY,
            address TEXT NOT NULL,
            name TEXT NOT NULL,
            expire_ms {int64} NOT NULL
        )""",
        """CREATE TABLE leases (
            tenant TEXT NOT NULL,
            id TEXT NOT NULL,
            node {int64} NOT NULL REFERENCES nodes ON DELETE CASCADE,
            PRIMARY KEY (tenant, id)
        ) {clustered}""",
        "CREATE INDEX leases_by_node ON leases (node)",
    ],
    [
        """CREATE TABLE worker_calls (
            session {int64} NOT NULL,
            wait TEXT NOT NULL,
            name TEXT NOT NULL,
            tool TEXT NOT NULL,
            holder TEXT NOT NULL,
            since_ms {int64} NOT NULL,
            tenant TEXT NOT NULL,
            PRIMARY KEY (session, wait)
        ) {clustered}""",
        "CREATE INDEX worker_calls_in_order ON worker_calls (name, holder, tenant, since_ms)",
        "CREATE TABLE workers (id TEXT PRIMARY KEY, expire_ms {int64} NOT NULL)",
        """CREATE TABLE worker_offers (
            id TEXT PRIMARY KEY,
            name TEXT NOT NULL,
            started_ms {int64} NOT NULL,
            body {bytes} NOT NULL
        )""",
        """CREATE TABLE worker_stragglers (
            session {int64} NOT NULL,
            wait TEXT NOT NULL,
            holder TEXT NOT NULL,
            PRIMARY KEY (session, wait)
        ) {clustered}""",
        """CREATE TABLE suspects (
            session {int64} NOT NULL,
            subject TEXT NOT NULL,
            strikes INTEGER NOT NULL,
            quiet_crashes INTEGER NOT NULL,
            width INTEGER NOT NULL,
            hold_seconds INTEGER NOT NULL,
            convictions INTEGER NOT NULL,
            last_crash {int64} NOT NULL,
            run {int64} NOT NULL,
            PRIMARY KEY (session, subject)
        ) {clustered}""",
        "CREATE TABLE worker_tools (name TEXT PRIMARY KEY, body {bytes} NOT NULL)",
        "ALTER TABLE events ADD COLUMN checksum INTEGER",
        "ALTER TABLE snapshots ADD COLUMN checksum INTEGER",
        "ALTER TABLE memories ADD COLUMN checksum INTEGER",
        "ALTER TABLE blobs ADD COLUMN size {int64}",
        "ALTER TABLE blobs ADD COLUMN pieces {int64}",
        """CREATE TABLE blob_pieces (
            blob {int64} NOT NULL,
            number INTEGER NOT NULL,
            checksum INTEGER NOT NULL,
            data {bytes} NOT NULL,
            UNIQUE (blob, number)
        )""",
        "ALTER TABLE staged ADD COLUMN tenant TEXT NOT NULL DEFAULT ''",
        """CREATE TABLE stored_bytes (
            tenant TEXT NOT NULL,
            node {int64} NOT NULL,
            bytes {int64} NOT NULL,
            PRIMARY KEY (tenant, node)
        ) {clustered}""",
        "ALTER TABLE sessions ADD COLUMN owner TEXT",
        f"CREATE TABLE ledger ({_CALL}, PRIMARY KEY (tenant, time_ms, id)) {{clustered}}",
        "CREATE INDEX ledger_by_owner ON ledger (tenant, owner, time_ms, id) WHERE owner != ''",
        """CREATE INDEX ledger_by_session ON ledger (tenant, session, time_ms, id)
            WHERE session != ''""",
        """CREATE TABLE ledger_labels (
            tenant TEXT NOT NULL,
            session TEXT NOT NULL,
            label {int64} NOT NULL,
            owner TEXT NOT NULL,
            PRIMARY KEY (tenant, session, label)
        ) {clustered}""",
        "CREATE INDEX ledger_labels_by_value ON ledger_labels (tenant, label)",
        "CREATE INDEX ledger_labels_by_owner ON ledger_labels (tenant, owner)",
        f"""CREATE TABLE ledger_recent (
            {_CALL}, moving INTEGER, PRIMARY KEY (tenant, time_ms, id)
        ) {{clustered}}""",
        f"""CREATE TABLE ledger_days (
            tenant TEXT NOT NULL, {_DAY}, PRIMARY KEY (tenant, day, agent, model, purpose)
        ) {{clustered}}""",
        "CREATE INDEX ledger_days_in_order ON ledger_days (day)",
        f"""CREATE TABLE ledger_owner_days (
            tenant TEXT NOT NULL, owner TEXT NOT NULL, {_DAY},
            PRIMARY KEY (tenant, owner, day, agent, model, purpose)
        ) {{clustered}}""",
        "ALTER TABLE sessions ADD COLUMN activity_ms {int64}",
        "ALTER TABLE sessions ADD COLUMN agent TEXT",
        "CREATE INDEX sessions_by_owner ON sessions (tenant, owner, key) WHERE owner IS NOT NULL",
        """CREATE INDEX sessions_by_activity ON sessions (tenant, owner, activity_ms, key)
            WHERE owner IS NOT NULL AND parent_id IS NULL""",
        "CREATE INDEX sessions_by_agent ON sessions (tenant, agent, key)",
        """CREATE TABLE cards (
            session {int64} PRIMARY KEY,
            body {bytes} NOT NULL,
            checksum INTEGER NOT NULL
        )""",
        """CREATE TABLE feedback (
            session {int64} NOT NULL,
            turn {int64} NOT NULL,
            by_user INTEGER NOT NULL,
            seq {int64} NOT NULL,
            tenant TEXT NOT NULL,
            rating INTEGER NOT NULL,
            PRIMARY KEY (session, turn, by_user)
        ) {clustered}""",
        "CREATE INDEX feedback_by_rating ON feedback (tenant, rating, session)",
        "ALTER TABLE nodes ADD COLUMN revisions TEXT",
        "ALTER TABLE sessions ADD COLUMN created_ms {int64}",
        """CREATE TABLE failures (
            session {int64} NOT NULL,
            seq {int64} NOT NULL,
            tenant TEXT NOT NULL,
            reason {int64} NOT NULL,
            time_ms {int64} NOT NULL,
            PRIMARY KEY (session, seq)
        ) {clustered}""",
        "CREATE INDEX failures_by_reason ON failures (tenant, reason, session, time_ms)",
        """CREATE TABLE budgets (
            budget {int64} NOT NULL,
            node {int64} NOT NULL,
            measure TEXT NOT NULL,
            amount {int64} NOT NULL,
            PRIMARY KEY (budget, node, measure)
        ) {clustered}""",
        """CREATE TABLE budget_users (
            session {int64} NOT NULL,
            budget {int64} NOT NULL,
            PRIMARY KEY (session, budget)
        ) {clustered}""",
        "CREATE INDEX budget_users_by_budget ON budget_users (budget)",
        """CREATE TABLE user_bytes (
            who {int64} NOT NULL,
            session {int64} NOT NULL,
            bytes {int64} NOT NULL,
            PRIMARY KEY (who, session)
        ) {clustered}""",
        "CREATE INDEX user_bytes_by_session ON user_bytes (session)",
        """CREATE TABLE reserves (
            id {int64} PRIMARY KEY,
            purse {int64} NOT NULL,
            position {int64} NOT NULL,
            amount {int64} NOT NULL,
            node {int64} NOT NULL REFERENCES nodes ON DELETE CASCADE
        )""",
        "CREATE INDEX reserves_in_order ON reserves (purse, position)",
        "CREATE TABLE ledger_gaps (tenant TEXT PRIMARY KEY, until_ms {int64} NOT NULL)",
        """CREATE TABLE tabs (
            session {int64} NOT NULL,
            began {int64} NOT NULL,
            id {int64} NOT NULL,
            time_ms {int64} NOT NULL,
            agent TEXT NOT NULL,
            model TEXT NOT NULL,
            purpose TEXT NOT NULL,
            usage {bytes} NOT NULL,
            PRIMARY KEY (session, began, id)
        ) {clustered}""",
        """CREATE TABLE authors (
            key {int64} NOT NULL,
            label {int64} NOT NULL,
            tenant TEXT NOT NULL,
            PRIMARY KEY (key, label)
        ) {clustered}""",
        "CREATE INDEX authors_by_label ON authors (label, key)",
        # The feed's positions count only within one lineage, and each copy of a store begins one.
        "CREATE TABLE lineage (id TEXT NOT NULL)",
        "INSERT INTO lineage SELECT CAST(random() AS TEXT) WHERE EXISTS (SELECT 1 FROM events)",
        """CREATE TABLE notifications (
            session {int64} NOT NULL,
            seq {int64} NOT NULL,
            webhook TEXT NOT NULL,
            tenant TEXT NOT NULL,
            node {int64} NOT NULL,
            tries INTEGER NOT NULL,
            due_ms {int64} NOT NULL,
            expire_ms {int64} NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (session, seq, webhook)
        ) {clustered}""",
        "CREATE INDEX notifications_by_due ON notifications (webhook, node, tenant, due_ms)",
        "CREATE INDEX notifications_by_age ON notifications (webhook, tenant, expire_ms)",
        # While this has a row, `conversion.py` has not finished with the rows of format 1.
        "CREATE TABLE conversion (session {int64} NOT NULL, seq {int64} NOT NULL)",
        """INSERT INTO conversion SELECT 0, 0
            WHERE EXISTS (SELECT 1 FROM events) OR EXISTS (SELECT 1 FROM tombstones)""",
    ],
]

NEW_LINEAGE = "INSERT INTO lineage VALUES (CAST(random() AS TEXT))"

FIRST_EVENTS = "CREATE INDEX IF NOT EXISTS first_events ON events (landmark) WHERE seq = 1"
"""It finds forks and imports. It follows the migrations, which a damaged page must not stop."""


def migrations_after(version: int, **dialect: str) -> list[tuple[int, list[str]]]:
    """Each later version, with the statements that lead to it."""
    return [
        (index + 1, [statement.format(**dialect) for statement in MIGRATIONS[index]])
        for index in range(version, len(MIGRATIONS))
    ]


class NoStore(StartupError):
    """There is none yet, and a server would make it."""


def check_not_newer(name: str, version: int) -> None:
    if version > len(MIGRATIONS):
        raise StartupError(
            f"{name} was written by a newer Sojourn (format {version}; this one reads up to "
            f"{len(MIGRATIONS)}): upgrade Sojourn"
        )
