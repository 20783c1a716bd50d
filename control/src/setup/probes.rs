//! Tests of the rights that the pipeline needs, and of what `init` has installed. They change nothing.

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::Kafka;
use tidemark_connect::postgres::RowReader;
use tidemark_connect::{Error, Result};
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::postgres::ddl::{Capture, capture_function, capture_settings};

use crate::store::Store;
use crate::survey::Survey;

const FUNCTION: &str = "SELECT prosrc, coalesce(proconfig[2:], '{}'), \
     prosecdef AND has_function_privilege('public', oid, 'EXECUTE') FROM pg_proc WHERE oid = to_regproc($1)";
const STATE_RIGHTS: &str = "SELECT string_agg(DISTINCT c.relname, ', ') FROM pg_class c, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) needed \
     WHERE c.relnamespace = to_regnamespace($1) AND c.relkind = 'r' AND c.relname <> 'outbox_spare' AND NOT has_table_privilege(c.oid, needed)";
const OUTBOX_RIGHTS: &str = "SELECT has_sequence_privilege($1, 'USAGE'), has_table_privilege($2, 'DELETE')";
const MAY_INSTALL: &str = "SELECT has_database_privilege(current_database(), 'CREATE') OR to_regnamespace($1) IS NOT NULL, current_database()::text";

/// For an owner of the trigger functions: the first twenty, and how many there are.
const UNREADABLE_SEQUENCES: &str = "SELECT owner::regrole::text, \
     array_to_string((array_agg(format('%I.%I', nspname, relname) ORDER BY c.oid))[:20], ', '), count(*) \
     FROM (SELECT DISTINCT proowner FROM pg_proc WHERE pronamespace = to_regnamespace($1) AND starts_with(proname, 'capture_')) capture (owner), \
     pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
     WHERE CASE WHEN relkind = 'S' AND relpersistence <> 't' AND NOT starts_with(nspname, 'tidemark_') \
     THEN NOT has_sequence_privilege(owner, c.oid, 'SELECT, USAGE') END GROUP BY owner LIMIT 1";

const GUARD_ROLE: &str = "SELECT rolsuper OR rolbypassrls, relkind = 'v' AND NOT EXISTS \
     (SELECT FROM pg_options_to_table(reloptions) WHERE CASE option_name WHEN 'security_invoker' THEN option_value::bool END) \
     FROM pg_roles, pg_class c WHERE rolname = $1 AND c.oid = $2";

pub async fn may_install(store: &Store) -> Result<()> {
    let row = store.one(MAY_INSTALL, &[&store.schema]).await?;
    if row.get(0) {
        return Ok(());
    }
    Err(Error::refused(
        format!("this role may not create a schema in database {:?}", row.get::<_, &str>(1)),
        "GRANT CREATE ON DATABASE, or have a DBA run what `tidemark init --print` shows",
    ))
}

pub async fn ownership(store: &Store, config: &Config, kafka: &Kafka, clickhouse: &ClickHouse) -> Result<()> {
    let ((control, _), tables) = tokio::try_join!(kafka.blocking(Kafka::history), clickhouse.tables())?;
    store.check_may_set_up(config, (kafka, control.owner.as_ref()), (clickhouse, !tables.is_empty())).await
}

pub async fn capture(store: &Store, survey: &Survey) -> Result<()> {
    let outdated = |cause: String| Err(Error::refused(cause, "run `tidemark init`"));
    for binding in survey.streams.iter().map(|stream| stream.binding()) {
        if !has_current_function(store, binding).await? {
            return outdated(format!("the trigger function of stream {} is out of date", binding.name()));
        }
    }
    store.lack_of_capture().await?.map_or(Ok(()), |lack| Err(lack.into()))
}

pub async fn unreadable_sequences(store: &Store) -> Result<Option<Problem>> {
    let row = store.optional(UNREADABLE_SEQUENCES, &[&store.schema]).await?;
    Ok(row.map(|row| {
        let (owner, sequences, count): (&str, &str, i64) = (row.get(0), row.get(1), row.get(2));
        Problem::new(
            format!(
                "capture's owner {owner} may not read {count} of the sequences, so lastval() fails after a draw from one and a captured write"
            ),
            format!("if the application uses lastval(): GRANT SELECT ON SEQUENCE {sequences} TO {owner}"),
        )
    }))
}

pub async fn guard(store: &Store, binding: &Binding, role: &str) -> Result<()> {
    let relation = binding.source.relation();
    let Some(row) = store.optional(GUARD_ROLE, &[&role, &relation.oid]).await? else {
        return Err(Error::refused(
            format!("there is no role {role:?}"),
            "create it, or correct `guard_role`",
        ));
    };
    if row.get(0) {
        Err(Error::refused(
            format!("role {role:?} bypasses row-level security"),
            "name a role that is no superuser and has no BYPASSRLS in `guard_role`",
        ))
    } else if row.get(1) {
        Err(Error::refused(
            format!("view {relation} reads its tables as its owner, and not as role {role:?}"),
            format!("ALTER VIEW {} SET (security_invoker = true)", relation.sql_name()),
        ))
    } else {
        Ok(())
    }
}

pub async fn rights(store: &Store, survey: &Survey) -> Result<()> {
    let outbox = &survey.outbox;
    if let Some(tables) = store.one(STATE_RIGHTS, &[&store.schema]).await?.get::<_, Option<String>>(0) {
        let mend = format!("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {}", store.schema);
        return Err(Error::refused(format!("it lacks a right on {tables}"), mend));
    }
    let row = store.one(OUTBOX_RIGHTS, &[&outbox.sequence_oid, &outbox.relation.oid]).await?;
    if !row.get::<_, bool>(0) {
        Err(Error::refused(
            "it may not use the outbox's sequence",
            format!("GRANT USAGE, UPDATE ON SEQUENCE {}", outbox.sequence),
        ))
    } else if outbox.is_trimmed() && !row.get::<_, bool>(1) {
        Err(Error::refused(
            "it may not trim the outbox",
            format!("GRANT DELETE ON {}", outbox.relation.sql_name()),
        ))
    } else {
        Ok(())
    }
}

/// Whether the stream's trigger function is the one that `init` would make now.
pub async fn has_current_function(store: &Store, binding: &Binding) -> Result<bool> {
    let (capture, name) =
        (Capture { names: &store.names, binding }, capture_function(&store.names, binding.name()));
    let installed = store.optional(FUNCTION, &[&name]).await?.map(|row| (row.get(0), row.get(1), row.get(2)));
    let settings: Vec<_> =
        capture_settings(binding).iter().map(|(name, value)| format!("{name}={value}")).collect();
    Ok(installed == Some((capture.body(), settings, true)))
}

/// Fails as the producer would, for want of a right or because rows are hidden.
pub async fn probe_rows(store: &Store, binding: &Binding) -> Result<()> {
    RowReader::new(binding.clone(), 0).probe(store).await
}
