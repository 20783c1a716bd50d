//! Connections come from the environment alone. No error here quotes a value, which may hold a password.

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::Tls;
use crate::{Error, Result};

/// Reads `NAME`, or the file that `NAME_FILE` points to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Environment;

/// An HTTP server, with its credentials kept out of the URL.
#[derive(Clone)]
pub struct HttpEndpoint {
    pub url: Url,
    pub user: Option<String>,
    pub password: Option<SecretString>,
    /// `None` for `http://`.
    pub tls: Option<Tls>,
}

impl HttpEndpoint {
    /// The scheme, host and port, which is all that logs may show.
    pub fn shown(&self) -> String {
        self.url.origin().ascii_serialization()
    }
}

impl Environment {
    pub fn optional(self, name: &str) -> Result<Option<SecretString>> {
        let file_name = format!("{name}_FILE");
        let set = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let value = match (set(name), set(&file_name)) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(Error::refused(format!("both {name} and {file_name} are set"), "unset one"));
            }
            (Some(value), None) => value
                .into_string()
                .map_err(|_| Error::refused(format!("{name} is not UTF-8"), "set it again"))?,
            (None, Some(path)) => std::fs::read_to_string(path).map_err(|error| {
                Error::refused(
                    format!("cannot read the file that {file_name} names: {error}"),
                    "check its path and permissions",
                )
            })?,
        };
        Ok(Some(value.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()))
    }

    pub fn required(self, name: &str, example: &str) -> Result<SecretString> {
        self.optional(name)?.ok_or_else(|| {
            Error::refused(
                format!("{name} is not set"),
                format!("set it, or {name}_FILE, to something like {example}"),
            )
        })
    }

    /// Reads `{prefix}_URL`. `{prefix}_USER` and `{prefix}_PASSWORD` override credentials in it.
    pub fn http_endpoint(self, prefix: &str, example: &str) -> Result<HttpEndpoint> {
        let name = format!("{prefix}_URL");
        let invalid = |why: String| {
            let mend =
                format!("write it like {example}, and percent-encode any reserved character in a password");
            Error::refused(format!("{name} is not an HTTP URL: {why}"), mend)
        };
        let text = self.required(&name, example)?;
        let mut url = Url::parse(text.expose_secret().trim()).map_err(|error| invalid(error.to_string()))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid("it does not start with http:// or https://".to_owned()));
        }
        // With a `/`, `?` or `#` in the password, its start would be shown as the port.
        if url.path().contains('@')
            || url.fragment().is_some()
            || url.query_pairs().any(|(name, _)| name.contains('@'))
        {
            return Err(invalid("it has an `@` or a `#` after its host".to_owned()));
        }
        let (tls, is_https) = (Tls::from_environment(prefix)?, url.scheme() == "https");
        if tls.is_set() && !is_https {
            return Err(Error::refused(
                format!("{prefix}_CA or {prefix}_CERT is set, but {name} is not encrypted"),
                "start it with https://, and give it the server's HTTPS port",
            ));
        }
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let in_query =
            |key: &str| url.query_pairs().find(|(name, _)| name == key).map(|(_, value)| value.into_owned());
        let user = Some(decoded(url.username())).filter(|user| !user.is_empty()).or_else(|| in_query("user"));
        let password = url.password().map(decoded).or_else(|| in_query("password")).map(SecretString::from);
        url.set_query(None);
        url.set_username("")
            .and(url.set_password(None))
            .map_err(|()| invalid("it has no host".to_owned()))?;
        Ok(HttpEndpoint {
            url,
            tls: is_https.then_some(tls),
            user: self
                .optional(&format!("{prefix}_USER"))?
                .map(|user| user.expose_secret().to_owned())
                .or(user),
            password: self.optional(&format!("{prefix}_PASSWORD"))?.or(password),
        })
    }
}
