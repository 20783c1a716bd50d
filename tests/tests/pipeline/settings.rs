//! What is read and written is the same under any setting of a database, a role or a session.

use tidemark_tests::{Pipeline, Server, Servers, Session, assert_mentions, install};

use crate::setup::{as_role, new_role};

const HOSTILE: [&str; 14] = [
    "search_path = own, public, pg_catalog",
    "default_transaction_read_only = on",
    "default_transaction_isolation = serializable",
    "default_transaction_deferrable = on",
    "default_table_access_method = other",
    "standard_conforming_strings = off",
    "backslash_quote = off",
    "array_nulls = off",
    "transform_null_equals = on",
    "quote_all_identifiers = on",
    "exit_on_error = on",
    "client_encoding = LATIN1",
    "xmloption = document",
    "timezone_abbreviations = 'Australia'",
];

/// Each fits at least as well as PostgreSQL's own, and fails when it is called.
const SHADOWS: &str = "DO $$ DECLARE shadow text; BEGIN
    FOREACH shadow IN ARRAY ARRAY['concat(text)', 'concat(int)', 'concat(text[])', 'concat(bigint, text, numeric)',
        'num_nulls(xml)', 'octet_length(text)', 'unnest(text[])', 'format(text, name, name)', 'random()',
        'clock_timestamp()', 'to_regclass(text)', 'ints(int, int)', 'mixed(int, bigint)', 'texts(text, text)'] LOOP
        EXECUTE 'CREATE FUNCTION own.' || shadow || ' RETURNS bool LANGUAGE plpgsql AS ''BEGIN RAISE assert_failure; END''';
    END LOOP; END $$;
    CREATE OPERATOR own.= (LEFTARG = int, RIGHTARG = bigint, FUNCTION = own.mixed);
    CREATE OPERATOR own.> (LEFTARG = int, RIGHTARG = bigint, FUNCTION = own.mixed);
    CREATE OPERATOR own.> (LEFTARG = int, RIGHTARG = int, FUNCTION = own.ints);
    CREATE OPERATOR own.= (LEFTARG = text, RIGHTARG = text, FUNCTION = own.texts)";

fn streams(tables: &[&str]) -> String {
    tables.iter().map(|table| format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n")).collect()
}

#[tokio::test]
async fn no_setting_changes_the_copy_and_a_users_code_still_finds_its_names() {
    let mut pipeline = Pipeline::new().await;
    let role = as_role(&mut pipeline).await;
    pipeline
        .sql(&format!(
            "CREATE SCHEMA apart AUTHORIZATION {role}; CREATE EXTENSION citext SCHEMA apart;
             CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler; SET ROLE {role}; CREATE SCHEMA own;
             CREATE TABLE odd (tags text[], class regclass, doc xml, PRIMARY KEY (tags, class));
             CREATE TABLE mixed (tenant bigint, name apart.citext, PRIMARY KEY (tenant, name));
             CREATE TABLE items (id int PRIMARY KEY, v text, list int[]); CREATE TABLE own.migrations (tag text);
             CREATE FUNCTION own.shout(text) RETURNS text LANGUAGE sql STABLE AS 'SELECT upper($1)';
             CREATE FUNCTION own.loud(text) RETURNS text LANGUAGE sql STABLE SET search_path = own AS 'SELECT shout($1)';
             ALTER FUNCTION own.loud RESET search_path; CREATE VIEW louder AS SELECT id, own.loud(v) AS v, list FROM items;
             INSERT INTO odd VALUES ('{{a,NULL}}', 'items', 'one<b/>');
             INSERT INTO mixed SELECT n % 2, (ARRAY['a', 'B', 'c'])[n % 3 + 1] || n FROM generate_series(1, 200) n;
             INSERT INTO items SELECT n, 'né', '{{1}}' FROM generate_series(1, 200) n; {SHADOWS};
             CREATE FUNCTION own.note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO migrations VALUES (tg_tag); END';
             RESET ROLE; CREATE EVENT TRIGGER audit ON ddl_command_end WHEN TAG IN ('CREATE TRIGGER') EXECUTE FUNCTION own.note()"
        ))
        .await;
    pipeline.sql(&HOSTILE.map(|setting| format!("ALTER ROLE {role} SET {setting};")).concat()).await;
    let file = |tables| format!("{}view = 'louder'\n[producer]\nbatch_rows = 70", streams(tables));
    pipeline.configure(&file(&["mixed", "items"]));
    let application = Session::open(&pipeline.servers.postgres).await;
    application.sql(&pipeline.ok(&["init", "--print"]).await).await;
    pipeline.init(&file(&["odd", "mixed", "items"])).await;
    let _stage = pipeline.run();
    pipeline.wait().await;

    application
        .sql(
            "BEGIN READ WRITE; INSERT INTO odd VALUES (ARRAY['b', NULL], 'mixed', NULL);
             UPDATE odd SET doc = xmlparse(content 'two<b/>'); UPDATE items SET v = 'ça'; COMMIT",
        )
        .await;
    pipeline.ok(&["backfill", "items", "--where", "shout(v) IS NOT NULL"]).await;
    pipeline.wait().await;
    let odd = pipeline.clickhouse("SELECT * FROM {db}.odd ORDER BY tags").await;
    assert_eq!(odd, "{a,NULL}\tpublic.items\ttwo<b/>\n{b,NULL}\tpublic.mixed\ttwo<b/>");
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items WHERE v LIKE '%A'").await, "200");
    pipeline.assert_equal("mixed", "*").await;
    pipeline.ok(&["reconcile", "--once"]).await;
    pipeline.ok(&["check"]).await;
    let stored = "SELECT DISTINCT amname FROM pg_class JOIN pg_am a ON a.oid = relam
                  WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'r'";
    assert_eq!(pipeline.sql(stored).await, "heap");
}

#[tokio::test]
async fn the_guards_policy_finds_its_names_and_the_guard_is_not_shadowed() {
    let pipeline = Pipeline::new().await;
    let (reader, _) = new_role(&pipeline, "reader").await;
    pipeline
        .sql(&format!(
            "CREATE SCHEMA own; {SHADOWS}; CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE own.shown AS SELECT 1 AS id;
             CREATE FUNCTION may_see(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN $1 IN (TABLE shown); END';
             ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY listed ON items USING (may_see(id));
             GRANT USAGE ON SCHEMA own TO {reader}; GRANT SELECT ON items, own.shown TO {reader};
             INSERT INTO items VALUES (1, 'apple'), (2, 'apple'); ALTER DATABASE {} SET {}",
            pipeline.name, HOSTILE[0]
        ))
        .await;
    let search = format!("[stream.search]\nscope = []\ntext = ['v']\nguard_role = '{reader}'");
    pipeline.init(&(streams(&["items"]) + &search)).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    let answer = pipeline.tidemark(&["search", "items", "--text", "apple", "--json"]).await.json();
    assert_eq!(
        (answer["hits"].as_array().map(Vec::len), answer["hits"][0]["key"]["id"].as_i64()),
        (Some(1), Some(1))
    );
}

#[tokio::test]
async fn a_type_in_a_private_schema_works_or_the_grant_is_named() {
    let mut pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE SCHEMA private; CREATE EXTENSION citext SCHEMA private; CREATE EXTENSION vector SCHEMA private;
             CREATE TYPE private.mood AS ENUM ('sad', 'glad'); CREATE DOMAIN private.humour AS private.mood NOT NULL;
             CREATE TABLE moods (id private.humour PRIMARY KEY, v private.vector) PARTITION BY LIST (id);
             CREATE TABLE sad PARTITION OF moods FOR VALUES IN ('sad'); INSERT INTO moods VALUES ('sad', '[1,2]');
             CREATE TABLE names (id private.citext PRIMARY KEY)",
        )
        .await;
    pipeline.init(&streams(&["moods"])).await;
    let (role, url) = new_role(&pipeline, "stages").await;
    pipeline
        .sql(&format!(
            "GRANT USAGE ON SCHEMA {{schema}} TO {role}; GRANT SELECT ON moods, names TO {role};
             GRANT ALL ON ALL TABLES IN SCHEMA {{schema}} TO {role}; GRANT ALL ON ALL SEQUENCES IN SCHEMA {{schema}} TO {role}"
        ))
        .await;
    pipeline.servers.postgres = url;
    let _stage = pipeline.run();
    pipeline.servers = pipeline.direct.clone();
    pipeline.wait().await;
    pipeline
        .sql(
            "CREATE TABLE glad (LIKE moods); INSERT INTO glad VALUES ('glad', NULL);
             ALTER TABLE moods ATTACH PARTITION glad FOR VALUES IN ('glad')",
        )
        .await;
    pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse("SELECT * FROM {db}.moods__exact ORDER BY id").await,
        "glad\t[]\nsad\t[1,2]"
    );

    pipeline.init(&streams(&["moods", "names"])).await;
    pipeline.sql("INSERT INTO names VALUES ('Bob')").await;
    let grant = format!("GRANT USAGE ON SCHEMA private TO {role}");
    pipeline.problem(&grant).await;
    pipeline.sql(&grant).await;
    pipeline.wait().await;
    pipeline.assert_equal("names", "id").await;
}

#[tokio::test]
async fn money_is_read_in_the_databases_locale_and_follows_a_change_of_it() {
    let locales = install("locales").await;
    let postgres = Server::start_with("postgres", &[("locales", &locales.to_string_lossy())]).await;
    let pipeline = Pipeline::on(Servers { postgres: postgres.address.clone(), ..Servers::shared() }).await;
    let set_locale = async |on: &str, locale: &str| {
        pipeline.sql(&format!("ALTER {on} {} SET lc_monetary = '{locale}'", pipeline.name)).await
    };
    set_locale("DATABASE", "ja_JP.UTF-8").await;
    pipeline
        .sql(
            "CREATE DOMAIN price AS money; CREATE TYPE entry AS (amount price); CREATE TABLE coins (id price PRIMARY KEY);
             CREATE TABLE bills (id int PRIMARY KEY, total money, parts money[]); CREATE TABLE lines (id int PRIMARY KEY, v entry);
             INSERT INTO bills VALUES (1, '1234', '{5}'); INSERT INTO lines VALUES (1, '(6)'); INSERT INTO coins VALUES ('100')",
        )
        .await;
    set_locale("ROLE postgres IN DATABASE", "C").await;
    pipeline.init(&streams(&["bills", "lines", "coins"])).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("UPDATE coins SET id = id * 5").await;
    pipeline.wait().await;
    let copied = async || {
        pipeline.clickhouse("SELECT total, parts[1], v, c.id FROM {db}.bills__exact, {db}.lines__exact, {db}.coins__exact c").await
    };
    assert_eq!(copied().await, "￥1,234\t￥5\t(￥6)\t￥500");
    assert_eq!(pipeline.clickhouse("SELECT total + parts[1] FROM {db}.bills").await, "1239");

    set_locale("DATABASE", "C").await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["lc_monetary"]);
    pipeline.problem("init --rebuild coins").await;
    pipeline.ok(&["init", "--rebuild", "coins"]).await;
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.sql("UPDATE coins SET id = id * 2").await;
    pipeline.wait().await;
    assert_eq!(copied().await, "$12.34\t$0.05\t($0.06)\t$10.00");
    drop(stage);
    pipeline.remove().await;
}
