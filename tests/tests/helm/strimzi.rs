//! Plays Strimzi's user operator: a KafkaUser gets its ACLs on a real broker and a Secret, which goes when it does.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value as Json, json};
use tidemark_tests::{Acl, grant};

use crate::cluster::{items, name, role, text};
use crate::credentials::{Credentials, password};
use crate::release::Release;
use crate::tools::read;

pub const USERS: &str = "kafka.strimzi.io:kafkausers";
pub const TOPICS: &str = "kafka.strimzi.io:kafkatopics";

/// Each must be one that docs/security.md lists for that role.
fn acls(user: &Json) -> Vec<Acl> {
    let mut acls = Vec::new();
    for rule in items(&user["spec"]["authorization"]["acls"]) {
        let resource = &rule["resource"];
        let kind = text(&resource["type"]).replace("transactionalId", "transactional-id");
        let pattern = format!(
            "{}{}",
            text(&resource["name"]),
            if resource["patternType"] == "prefix" { "*" } else { "" }
        );
        let operations: Vec<_> = items(&rule["operations"]).iter().map(text).collect();
        let (principal, suffix) =
            (role(user).replace("producer", "produce"), pattern.split_once('.').unwrap().1);
        let row = format!("| {principal} | {kind} | `shop.{suffix}` | {} |", operations.join(", "));
        assert!(read("docs/security.md").contains(&row), "the docs lack {row}");
        let acl = |operation| [name(user), &kind, &pattern, operation].map(str::to_owned);
        acls.extend(operations.into_iter().map(acl));
    }
    acls
}

pub async fn operate(release: &Release<'_>, broker: &str, credentials: &Credentials) -> Infallible {
    let mut known = BTreeMap::new();
    loop {
        let uid = |user: Json| (text(&user["metadata"]["uid"]).to_owned(), user);
        let users: BTreeMap<_, _> = release.list(USERS).await.into_iter().map(uid).collect();
        for (_, gone) in known.iter().filter(|(uid, _)| !users.contains_key(*uid)) {
            let secret = release.path(&format!("secrets/{}", name(gone)));
            release.cluster.send(Method::DELETE, &secret, &Json::Null).await;
        }
        for (_, user) in users.iter().filter(|(uid, _)| !known.contains_key(*uid)) {
            assert_eq!(user["metadata"]["labels"]["strimzi.io/cluster"], "events");
            grant(broker, &acls(user)).await;
            let data = if user["spec"]["authentication"]["type"] == "tls" {
                let [certificate, key] = credentials.issue(name(user)).await;
                json!({"user.crt": certificate, "user.key": key})
            } else {
                json!({"password": password(name(user))})
            };
            release.secret(name(user), data).await;
        }
        known = users;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
