//! The text of a search's cursor: JSON, in hexadecimal.

use tidemark_rules::Seq;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// A digest of what is being listed.
    pub listing: u64,
    pub at: Option<Seq>,
    /// The last key, as RowBinary.
    pub after: Vec<u8>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Written {
    listing: u64,
    at: Option<Seq>,
    after: String,
}

impl Cursor {
    pub fn to_text(&self) -> String {
        let written = Written { listing: self.listing, at: self.at, after: hex::encode(&self.after) };
        hex::encode(serde_json::json!(written).to_string())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let Written { listing, at, after } = serde_json::from_slice(&hex::decode(text).ok()?).ok()?;
        Some(Self { listing, at, after: hex::decode(after).ok()? })
    }
}
