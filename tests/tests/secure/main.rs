//! Encrypted and authenticated connections, least rights, poolers and clusters. No test here needs a
//! failpoint, so `TIDEMARK_BIN` may name a release binary.

mod acls;
mod balancer;
mod certificates;
mod clickhouse;
mod clickhouse_users;
mod cluster;
mod kafka;
mod oauth;
mod pooler;
mod postgres;
mod profiles;
mod readers;
mod rights;
mod support;
