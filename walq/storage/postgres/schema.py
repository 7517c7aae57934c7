"""Creating and migrating walq's tables on a server: its locks, and who may use what a migration adds."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import StorageError
from ..sql.migrating import Schema, describe
from .session import LONG_IDLING, PostgresSession

# Others queue up behind a lock that is waited for, so the wait is short. Autovacuum takes a second to give way.
_TAKE_TURN = f"""SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '{LONG_IDLING}s';
    SELECT pg_advisory_xact_lock(hashtext('walq'), 0)"""
_META = "pg_class WHERE relname = 'walq_meta' AND pg_table_is_visible(oid)"
_RELATIONS = f"""SELECT CAST(CAST(oid AS regclass) AS text), relkind = 'S' FROM pg_class
    WHERE relkind IN ('r', 'S') AND starts_with(relname, 'walq_') AND relnamespace = (SELECT relnamespace FROM {_META})
    AND relowner = (SELECT relowner FROM {_META}) ORDER BY relname <> 'walq_jobs', relname"""
_GRANTS = """SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
    FROM pg_class, aclexplode(relacl) WHERE oid = to_regclass(:name) AND grantee <> relowner"""


class PostgresSchema(Schema):
    package = __package__
    session: PostgresSession

    def _exists(self) -> bool:
        return bool(self.session.rows(f"SELECT 1 FROM {_META}"))

    def _now(self) -> float:
        return float(self.session.rows("SELECT extract(epoch FROM clock_timestamp())")[0][0])

    def _run_script(self, script: str) -> None:
        self.session.script(script)

    def _place(self) -> tuple[str, str]:
        """The schema and the owner of the existing tables, quoted where SQL needs that."""
        names = "CAST(CAST(relnamespace AS regnamespace) AS text), CAST(CAST(relowner AS regrole) AS text)"
        ((schema, owner),) = self.session.rows(f"SELECT {names} FROM {_META}")
        return schema, owner

    def _require_rights(self, version: int) -> None:
        if version:
            test = f"""pg_has_role(relowner, 'MEMBER') AND has_schema_privilege(relowner, relnamespace, 'CREATE')
                FROM {_META}"""
        else:
            test = "has_schema_privilege(current_schema(), 'CREATE')"
        if self.session.rows(f"SELECT {test}") == [(True,)]:
            return
        cure = "run `walq migrate` as a role that has CREATE on the first schema of the search path"
        if version:
            schema, owner = self._place()
            cure = f"run `walq migrate` as {owner}, the owner of its tables, who needs CREATE on the schema {schema}"
        raise StorageError(f"{describe(version, self.location)}; {cure}")

    def _begin(self) -> None:
        self.session.begin("READ COMMITTED")
        self.session.script(_TAKE_TURN)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Whoever migrates, what is added gets the schema, the owner and the grants of the jobs."""
        session, (schema, owner) = self.session, self._place()
        session.script(f"SET LOCAL search_path = {schema}; SET LOCAL ROLE {owner}")
        before = session.rows(_RELATIONS)
        # walq_meta stays readable, so that a process that starts meanwhile can tell what it is waiting for.
        tables = [name for name, sequence in before if not sequence and name != "walq_meta"]
        session.script(f"LOCK TABLE {', '.join(tables)} IN ACCESS EXCLUSIVE MODE")
        yield
        for name, sequence in set(session.rows(_RELATIONS)).difference(before):
            for privilege, role in session.rows(_GRANTS, name="walq_jobs_id_seq" if sequence else "walq_jobs"):
                session.script(f"GRANT {privilege} ON {name} TO {role}")
