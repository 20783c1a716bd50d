//! HTTPS and users. The server is the development front, so this tests the client, and not ClickHouse's grants.

use tidemark_tests::{Pipeline, Server, Servers};

use crate::certificates::Certificates;
use crate::support::*;

#[tokio::test]
async fn https_takes_a_private_ca_and_a_password_or_a_certificate_and_each_fault_is_named() {
    let certificates = Certificates::new();
    let server = Server::secure("clickhouse", certificates.folder()).await;
    let mut pipeline =
        Pipeline::on(Servers { clickhouse: server.address.clone(), ..Servers::shared() }).await;
    let (plain, secure) = (server.port("port"), server.port("https-port"));
    let (right, wrong) = (format!("https://127.0.0.1:{secure}"), format!("https://localhost:{secure}"));
    let connect = |pipeline: &mut Pipeline, url: &str, settings: &str| {
        pipeline.servers.clickhouse = url.to_owned();
        pipeline.environment = variables("CLICKHOUSE", settings, &certificates);
    };

    connect(&mut pipeline, &right, "CA_FILE=bundle.crt USER=sink");
    pipeline.install_items("").await;
    assert_flows(&pipeline).await;
    for (user, settings) in [
        (format!("sink:{}", password("sink")), "CA_FILE=ca.crt"),
        (
            "certified".to_owned(),
            "CA_FILE=ca.crt CERT_FILE=client.crt KEY_FILE=locked.key KEY_PASSWORD=right",
        ),
    ] {
        connect(&mut pipeline, &format!("https://{user}@127.0.0.1:{secure}"), settings);
        pipeline.ok(&["check"]).await;
    }

    let untrusted = ["not signed by a trusted CA", "TIDEMARK_CLICKHOUSE_CA_FILE"];
    let unknown = ["Authentication failed", "TIDEMARK_CLICKHOUSE_PASSWORD"];
    for (url, settings, parts) in [
        (&right, "CA_FILE=other-ca.crt USER=sink", untrusted),
        (&wrong, "CA_FILE=ca.crt USER=sink", ["another host name", "the certificate lists"]),
        (&right, "CA_FILE=ca.crt USER=sink PASSWORD=wrong", unknown),
    ] {
        connect(&mut pipeline, url, settings);
        assert_broken(&pipeline, "sink", &parts).await;
    }
    for (url, settings, parts) in [
        (right.clone(), "USER=sink", untrusted),
        (right.clone(), "CA_FILE=ca.crt", unknown),
        (format!("http://127.0.0.1:{secure}"), "", ["ClickHouse at", "https://"]),
        (format!("http://127.0.0.1:{plain}"), "CA_FILE=ca.crt", ["is not encrypted", "https://"]),
        (format!("https://sink:1/{WRONG}@127.0.0.1:{secure}"), "", ["not an HTTP URL", "percent-encode"]),
    ] {
        connect(&mut pipeline, &url, settings);
        assert_check_names(&pipeline, &parts).await;
    }

    // A schema registry takes the same variables. The front stands in as far as the handshake.
    connect(&mut pipeline, &server.address, "");
    pipeline.environment =
        variables("SCHEMA_REGISTRY", &format!("URL={right} CA_FILE=other-ca.crt"), &certificates);
    assert_check_names(&pipeline, &["not signed by a trusted CA", "TIDEMARK_SCHEMA_REGISTRY_CA_FILE"]).await;
    pipeline.environment =
        variables("SCHEMA_REGISTRY", &format!("URL={right} CA_FILE=ca.crt"), &certificates);
    assert_check_names(&pipeline, &["404"]).await;
    pipeline.remove().await;
}
