//! The text of a search's cursor: JSON, in hexadecimal.

use tidemark_rules::Seq;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// A digest of what is being listed.
    pub listing: u64,
    pub at: Option<Seq>,
    /// The last key, as RowBinary.
    pub after: Vec<u8>,
    /// What that row has in the column that the listing is ordered by. `None` is NULL.
    pub value: Option<String>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Written {
    listing: u64,
    at: Option<Seq>,
    after: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value: Option<String>,
}

impl Cursor {
    pub fn to_text(&self) -> String {
        let written = Written {
            listing: self.listing,
            at: self.at,
            after: hex::encode(&self.after),
            value: self.value.clone(),
        };
        hex::encode(serde_json::json!(written).to_string())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let Written { listing, at, after, value } = serde_json::from_slice(&hex::decode(text).ok()?).ok()?;
        Some(Self { listing, at, after: hex::decode(after).ok()?, value })
    }
}
