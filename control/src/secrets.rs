//! Which columns look like secrets, by their names and types alone.

use tidemark_schemas::binding::Binding;
use tidemark_schemas::types::Kind;

/// Words of a column's name, in lower case, that it would be a surprise to find in a copy.
const SECRET_WORDS: [&str; 17] = [
    "password",
    "passwd",
    "pwd",
    "passphrase",
    "secret",
    "secrets",
    "token",
    "credential",
    "credentials",
    "salt",
    "encrypted",
    "otp",
    "totp",
    "ssn",
    "cvv",
    "apikey",
    "iban",
];
const SECRET_PAIRS: [[&str; 2]; 9] = [
    ["api", "key"],
    ["private", "key"],
    ["access", "key"],
    ["session", "key"],
    ["session", "data"],
    ["signing", "key"],
    ["card", "number"],
    ["backup", "codes"],
    ["recovery", "codes"],
];
/// A name that ends so is about a secret, and is none.
const HARMLESS_ENDS: [&str; 5] = ["id", "type", "name", "at", "url"];

fn looks_secret(name: &str) -> bool {
    let mut spaced = String::new();
    for (before, c) in std::iter::once(' ').chain(name.chars()).zip(name.chars()) {
        spaced.extend(
            (before.is_lowercase() && c.is_uppercase()).then_some(' ').into_iter().chain(c.to_lowercase()),
        );
    }
    let words: Vec<_> = spaced.split(|c: char| !c.is_alphanumeric()).collect();
    (words.iter().any(|word| SECRET_WORDS.contains(word))
        || words.windows(2).any(|two| SECRET_PAIRS.iter().any(|pair| pair == two)))
        && !words.last().is_some_and(|last| HARMLESS_ENDS.contains(last))
}

pub(crate) fn secrets(binding: &Binding) -> impl Iterator<Item = &String> {
    let own = binding.schema.columns().filter(|it| it.attribute > 0 && !it.is_shape);
    own.filter(|it| matches!(it.kind(), Kind::Text | Kind::Bytes | Kind::Uuid) && looks_secret(&it.name))
        .map(|it| &it.name)
}

#[cfg(test)]
mod tests {
    use super::looks_secret;

    #[test]
    fn secrets_are_known_by_whole_words() {
        for name in ["encrypted_password", "passwordHash", "API_KEY", "refreshToken", "otp_backup_codes"] {
            assert!(looks_secret(name), "{name}");
        }
        for name in ["token_id", "tokenizer", "footprint", "password_changed_at", "key", "asphalt"] {
            assert!(!looks_secret(name), "{name}");
        }
    }
}
