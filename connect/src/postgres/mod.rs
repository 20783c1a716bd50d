//! PostgreSQL: the connection, the catalog, and the rows of the streams.

mod catalog;
mod connection;
mod conninfo;
mod dial;
mod encryption;
mod endpoint;
mod errors;
mod rows;
mod text;

pub use catalog::standby;
pub use connection::{Param, Postgres, Transaction};
pub use endpoint::PostgresEndpoint;
pub use rows::{KeyBound, RowReader, SourceRow, transpose};
pub use text::KeyText;
