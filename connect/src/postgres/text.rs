//! Keys as text, in a database whose text need not be UTF-8.
//!
//! A byte that is not is written as NUL and two hexadecimal digits. PostgreSQL's text never has NUL, so no other key is
//! spelt that way.

use std::borrow::Cow;
use std::error::Error;

use bytes::BytesMut;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

type Failure = Box<dyn Error + Sync + Send>;

#[derive(Debug)]
pub struct KeyText<'a>(pub Cow<'a, str>);

impl KeyText<'_> {
    pub fn owned(parts: Vec<Self>) -> Vec<String> {
        parts.into_iter().map(|part| part.0.into_owned()).collect()
    }
}

impl<'a> FromSql<'a> for KeyText<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Failure> {
        let escaped = |chunk: std::str::Utf8Chunk<'_>| {
            chunk.invalid().iter().fold(chunk.valid().to_owned(), |text, byte| format!("{text}\0{byte:02x}"))
        };
        Ok(Self(str::from_utf8(raw).map_or_else(|_| raw.utf8_chunks().map(escaped).collect(), Cow::Borrowed)))
    }

    fn accepts(kind: &Type) -> bool {
        <&str as FromSql>::accepts(kind)
    }
}

impl ToSql for KeyText<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        let mut pieces = self.0.split('\0');
        out.extend_from_slice(pieces.next().unwrap_or_default().as_bytes());
        for piece in pieces {
            let unescaped = piece.split_at_checked(2).and_then(|(digits, rest)| {
                Some((u8::from_str_radix(digits, 16).ok().filter(|byte| !byte.is_ascii())?, rest))
            });
            let (byte, rest) = unescaped.unwrap_or((0, piece));
            out.extend_from_slice(&[byte]);
            out.extend_from_slice(rest.as_bytes());
        }
        Ok(IsNull::No)
    }

    fn accepts(kind: &Type) -> bool {
        <&str as ToSql>::accepts(kind)
    }

    to_sql_checked!();
}
