//! The ACLs that docs/security.md lists.

use tidemark_tests::Acl;

use crate::support::documented;

pub fn documented_acls(pipeline: &str) -> Vec<Acl> {
    let mut acls = Vec::new();
    for row in documented("Kafka ACLs", pipeline).lines().filter(|line| line.starts_with('|')).skip(2) {
        let cells: Vec<&str> = row.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        acls.extend(
            cells[4]
                .split(", ")
                .map(|operation| [cells[1], cells[2], cells[3], operation].map(str::to_owned)),
        );
    }
    acls
}
