//! libpq's connection strings against a server with TLS, SCRAM and client certificates.

use tidemark_tests::{Pipeline, Server, Servers, Session, eventually};

use crate::certificates::Certificates;
use crate::support::*;

/// A pipeline on a secure server, with the roles that its pg_hba.conf names.
pub async fn secure_pipeline(certificates: &Certificates) -> (Server, Pipeline) {
    let postgres = Server::secure("postgres", certificates.folder()).await;
    let pipeline = Pipeline::on(Servers { postgres: postgres.address.clone(), ..Servers::shared() }).await;
    for role in ["everything", "either", "cleartext", "certified"] {
        pipeline.sql(&format!("CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{}'", password(role))).await;
    }
    pipeline.install_items("").await;
    (postgres, pipeline)
}

#[tokio::test]
async fn each_sslmode_means_what_it_does_in_libpq_and_each_fault_is_named() {
    let certificates = Certificates::new();
    let (postgres, mut pipeline) = secure_pipeline(&certificates).await;
    let (port, name, folder) = (postgres.port("port"), pipeline.name.clone(), certificates.path(""));
    let url = |user: &str, host: &str, query: &str| {
        format!(
            "postgresql://{user}:{}@{host}:{port}/{name}?{}",
            password(user),
            query.replace("./", &folder)
        )
    };
    let (right, wrong) = ("127.0.0.1", "localhost");

    // The server shows whether a stage's connection is encrypted.
    for (place, (user, host, query, encrypted)) in [
        ("either", right, "sslmode=disable", "f"),
        ("either", right, "sslmode=allow", "f"),
        ("everything", right, "sslmode=allow", "t"),
        ("either", right, "", "t"),
        ("cleartext", right, "sslmode=prefer", "f"),
        ("either", right, "sslmode=prefer&sslrootcert=./other-ca.crt", "f"),
        ("either", wrong, "sslmode=require&channel_binding=require", "t"),
        ("either", wrong, "sslmode=verify-ca&sslrootcert=./ca.crt", "t"),
        ("either", right, "sslmode=verify-full&sslrootcert=./bundle.crt&gssencmode=disable", "t"),
        ("certified", right, "sslmode=require&sslcert=./client.crt&sslkey=./client.key", "t"),
    ]
    .into_iter()
    .enumerate()
    {
        pipeline.servers.postgres = url(user, host, &format!("{query}&application_name=mode{place}"));
        let stage = pipeline.start(&["reconcile"]);
        stage.ready().await;
        let sql = format!(
            "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'mode{place}'"
        );
        assert_eq!(pipeline.sql(&sql).await, encrypted, "{user} with {query}");
    }

    // Without Kafka, `check` is much quicker.
    pipeline.servers.kafka.clear();
    let (untrusted, misnamed) = ("not signed by a trusted CA", "is for another host name");
    for (user, host, query, parts) in [
        ("everything", right, "sslmode=disable", ["no encryption", "sslmode=verify-full"]),
        ("cleartext", right, "sslmode=require", ["rejects connection", "pg_hba.conf"]),
        ("either", right, "sslmode=require&sslrootcert=./other-ca.crt", [untrusted, "CA_FILE"]),
        ("either", right, "sslmode=verify-ca&sslrootcert=./other-ca.crt", [untrusted, "CA_FILE"]),
        ("either", right, "sslrootcert=system", [untrusted, "CA_FILE"]),
        ("either", right, "sslmode=verify-ca", ["prove nothing", "sslrootcert"]),
        ("either", right, "sslmode=require&sslrootcert=system", ["prove nothing", "verify-full"]),
        ("either", right, "sslmode=verify_full", ["`sslmode`", "verify-ca, verify-full"]),
        ("either", right, "sslmode=require&sslrootcert=./none", ["cannot read", "`sslrootcert`"]),
        ("either", right, "sslmode=require&sslcrl=./ca.crt", ["`sslcrl`", "not supported"]),
        ("either", right, "sslmode=disable&channel_binding=require", ["channel binding", "needs TLS"]),
        ("either", right, "dbname=absent", ["does not exist", "database name"]),
        ("certified", right, "sslmode=require", ["client certificate", "sslcert"]),
        ("certified", right, "sslcert=./client.crt&sslkey=./stranger.key", ["is not the key of", "together"]),
        ("certified", right, "sslcert=./client.crt&sslkey=./locked.key", ["private key", "KEY_PASSWORD"]),
    ] {
        pipeline.servers.postgres = url(user, host, query);
        assert_check_names(&pipeline, &parts).await;
    }

    pipeline.servers.kafka = pipeline.direct.kafka.clone();
    // A CA in the environment is enough to have the host name checked.
    for (host, settings, parts) in [
        (right, "CA_FILE=other-ca.crt", [untrusted, "TIDEMARK_POSTGRES_CA_FILE"]),
        (wrong, "CA_FILE=ca.crt", [misnamed, "a name that the certificate lists"]),
        (
            right,
            "CA_FILE=ca.crt PASSWORD=wrong",
            ["password authentication failed", "TIDEMARK_POSTGRES_PASSWORD"],
        ),
    ] {
        pipeline.servers.postgres = url("either", host, "");
        pipeline.environment = variables("POSTGRES", settings, &certificates);
        assert_broken(&pipeline, "produce", &parts).await;
    }

    pipeline.servers.postgres = format!("host={right} port={port} dbname='{name}' user=certified");
    let settings = "CA_FILE=ca.crt CERT_FILE=client.crt KEY_FILE=locked.key KEY_PASSWORD=right";
    pipeline.environment = variables("POSTGRES", settings, &certificates);
    assert_flows(&pipeline).await;
}

#[tokio::test]
async fn with_several_hosts_the_pipeline_finds_the_primary_and_follows_a_failover() {
    let certificates = Certificates::new();
    let (primary, mut pipeline) = secure_pipeline(&certificates).await;
    let standby = primary.standby().await;
    let (first, second) = (standby.port("port"), primary.port("port"));
    let hosts = format!("postgres://127.0.0.1:{first},127.0.0.1:{second}/{}", pipeline.name);
    pipeline.environment = variables("POSTGRES", "USER=everything CA_FILE=ca.crt", &certificates);

    pipeline.servers.postgres = format!("{hosts}?target_session_attrs=any");
    assert_check_names(&pipeline, &["is a standby"]).await;
    pipeline.servers.postgres = format!("{hosts}?target_session_attrs=standby");
    assert_check_names(&pipeline, &["`target_session_attrs`", "primary, read-write"]).await;
    pipeline.servers.postgres = hosts.clone();
    pipeline.ok(&["check"]).await;

    pipeline.servers.postgres = format!("{hosts}?target_session_attrs=read-write&channel_binding=require");
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (1, 'before')").await;
    pipeline.assert_items_arrive().await;
    pipeline.direct.postgres =
        pipeline.direct.postgres.replace(&format!(":{second}/"), &format!(":{first}/"));
    eventually("the standby has the row", async || pipeline.sql("SELECT v FROM items").await == "before")
        .await;
    primary.control("stop", &[]).await;
    let (read_only, away) =
        (format!("{first}: it is a standby, or read-only"), format!("{second}: error connecting"));
    assert_check_names(&pipeline, &[&read_only, &away, "wait for the failover"]).await;

    standby.control("promote", &[]).await;
    Session::open(&pipeline.direct.postgres).await.sql("INSERT INTO items VALUES (2, 'after')").await;
    pipeline.assert_items_arrive().await;
    assert_no_secret(&stage.stop().await);
}
