//! Grants ACLs on a broker. Kafka's own tool starts a JVM for each, and the `rdkafka` crate
//! has no call for it, so this sends the one request itself.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Topic;

const CREATE_ACLS: [u8; 4] = [0, 30, 0, 1];
const LITERAL: u8 = 3;
const PREFIXED: u8 = 4;
const ALLOW: u8 = 3;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn creation(principal: &str, resource: &str, name: &str, operation: &str) -> Vec<u8> {
    let code =
        |name: &str, codes: &[(&str, u8)]| codes.iter().find(|(known, _)| *known == name).expect(name).1;
    let resource = code(resource, &[("topic", 2), ("group", 3), ("transactional-id", 5)]);
    let operations =
        [("Read", 3), ("Write", 4), ("Create", 5), ("Delete", 6), ("Describe", 8), ("DescribeConfigs", 10)];
    let (name, pattern) = name.strip_suffix('*').map_or((name, LITERAL), |prefix| (prefix, PREFIXED));
    let (principal, allowed) =
        (string(&format!("User:{principal}")), vec![code(operation, &operations), ALLOW]);
    [vec![resource], string(name), vec![pattern], principal, string("*"), allowed].concat()
}

/// Principal, resource, name and operation.
pub type Acl = [String; 4];

/// Returns once the broker enforces them.
pub async fn grant(broker: &str, acls: &[Acl]) {
    let mut request =
        [&CREATE_ACLS[..], &[0; 4], &string("test"), &(acls.len() as u32).to_be_bytes()].concat();
    for [principal, resource, name, operation] in acls {
        request.extend(creation(principal, resource, name, operation));
    }
    let mut stream = TcpStream::connect(broker).await.unwrap();
    stream.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).await.unwrap();
    let mut answer = vec![0; stream.read_u32().await.unwrap() as usize];
    stream.read_exact(&mut answer).await.unwrap();
    // After the correlation id, the throttle time and the count: an error code and a message for each.
    let mut results = &answer[12..];
    for acl in acls {
        assert_eq!(results[..2], [0, 0], "{acl:?}: {}", String::from_utf8_lossy(&answer));
        results = &results[4 + i16::from_be_bytes([results[2], results[3]]).max(0) as usize..];
    }
    // The broker applies the controller's log in order, so it has the ACLs once it has a later topic.
    let marker = Topic { brokers: broker.to_owned(), name: format!("marker-{}", fastrand::u32(..)) };
    marker.create(1, &[]).await;
}
