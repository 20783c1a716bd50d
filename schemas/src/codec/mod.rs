//! PostgreSQL's binary values to Avro, and Avro to RowBinary, straight from one buffer into the next.
//!
//! Decoders borrow from their input and allocate nothing on the word of a length field. What runs for every value is
//! `#[inline(always)]`, because passing a `Value` or its `Result` through memory costs more than converting it.

mod avro;
mod cells;
mod cursor;
mod digests;
mod encode;
mod postgres;
mod reader;
mod rowbinary;
mod transcode;
mod words;

pub use cells::{cell_elements, cell_json};
pub use cursor::Cursor;
pub use encode::{EventEncoder, Fields, Stamp, key_from_record, key_text, put_key_text};
pub use rowbinary::{Liveness, RowLayout, StoredRow};
pub use transcode::{Transcoded, Transcoder};
pub use words::cell_texts;

/// Never quotes the value: errors end up in logs and reports.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error("the bytes end too early")]
    Truncated,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("{0}, which its ClickHouse type cannot hold")]
    CannotHold(&'static str),
    #[error("column {column}: {cause}")]
    InColumn { column: String, cause: Box<CodecError> },
}

impl CodecError {
    fn in_column(self, column: &str) -> Self {
        Self::InColumn { column: column.to_owned(), cause: Box::new(self) }
    }
}

type Result<T> = std::result::Result<T, CodecError>;
