//! Certificates and keys, which all connections take in one way, and what a failed handshake means.

use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslConnector, SslConnectorBuilder, SslMethod, SslVersion};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use secrecy::{ExposeSecret, SecretString};

use super::Environment;
use crate::{Error, Result};

/// PEM text, and the name under which it was given.
pub(crate) struct Pem {
    pub source: String,
    pub text: SecretString,
}

impl Pem {
    fn certificates(&self) -> Result<Vec<X509>> {
        let parsed = X509::stack_from_pem(self.text.expose_secret().as_bytes()).ok();
        parsed.filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
            Error::refused(
                format!("{} holds no PEM certificate", self.source),
                "give text that has -----BEGIN CERTIFICATE-----; a path belongs in the variable's _FILE form",
            )
        })
    }
}

/// What was given, before it is parsed.
pub(crate) struct TlsSources {
    pub ca: Option<Pem>,
    pub certificate: Option<Pem>,
    pub key: Option<Pem>,
    pub key_password: Option<SecretString>,
}

impl TlsSources {
    /// Reads `{prefix}_CA`, `{prefix}_CERT`, `{prefix}_KEY` and `{prefix}_KEY_PASSWORD`.
    pub fn from_environment(prefix: &str) -> Result<Self> {
        let pem = |suffix| {
            let source = format!("{prefix}_{suffix}");
            Ok::<_, Error>(Environment.optional(&source)?.map(|text| Pem { source, text }))
        };
        Ok(Self {
            ca: pem("CA")?,
            certificate: pem("CERT")?,
            key: pem("KEY")?,
            key_password: Environment.optional(&format!("{prefix}_KEY_PASSWORD"))?,
        })
    }

    pub fn parse(self, prefix: &str) -> Result<Tls> {
        let authorities = self.ca.map(|ca| ca.certificates()).transpose()?.unwrap_or_default();
        let (certificate, key) = match (self.certificate, self.key) {
            (None, None) => return Ok(Tls { authorities, identity: None }),
            (Some(certificate), Some(key)) => (certificate, key),
            (Some(half), None) | (None, Some(half)) => {
                return Err(Error::refused(
                    format!("{} is only half of a client certificate", half.source),
                    format!("set both {prefix}_CERT and {prefix}_KEY"),
                ));
            }
        };
        let chain = certificate.certificates()?;
        // With no password at all, OpenSSL would ask for one on the terminal.
        let password = self.key_password.as_ref().map_or("", ExposeSecret::expose_secret);
        let parsed = PKey::private_key_from_pem_callback(key.text.expose_secret().as_bytes(), |buffer| {
            Ok(buffer.iter_mut().zip(password.bytes()).map(|(place, byte)| *place = byte).count())
        });
        let parsed = parsed.map_err(|_| {
            Error::refused(
                format!("{} holds no PEM private key that can be read", key.source),
                format!("check the key, and {prefix}_KEY_PASSWORD if it is encrypted"),
            )
        })?;
        if !chain[0].public_key().is_ok_and(|public| public.public_eq(&parsed)) {
            return Err(Error::refused(
                format!("{} is not the key of {}", key.source, certificate.source),
                "give the two that belong together, with the client's own certificate first",
            ));
        }
        Ok(Tls { authorities, identity: Some(Identity { chain, key: parsed }) })
    }
}

/// A client certificate, with any intermediates after it.
#[derive(Clone)]
pub(crate) struct Identity {
    chain: Vec<X509>,
    key: PKey<Private>,
}

impl Identity {
    pub fn chain_pem(&self) -> Result<String> {
        to_pem(&self.chain)
    }

    /// Unencrypted PKCS #8, which every library reads.
    pub fn key_pem(&self) -> Result<SecretString> {
        Ok(String::from_utf8_lossy(&self.key.private_key_to_pem_pkcs8().map_err(unusable)?).as_ref().into())
    }
}

#[derive(Clone)]
pub struct Tls {
    /// If there are any, they are trusted instead of the system's.
    authorities: Vec<X509>,
    pub(crate) identity: Option<Identity>,
}

fn to_pem(certificates: &[X509]) -> Result<String> {
    let blocks: Result<Vec<_>, _> = certificates.iter().map(|certificate| certificate.to_pem()).collect();
    Ok(String::from_utf8_lossy(&blocks.map_err(unusable)?.concat()).into_owned())
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::refused(
        format!("TLS cannot be set up: {error}"),
        "check the certificates, and the system's OpenSSL",
    )
}

impl Tls {
    pub(crate) fn from_environment(prefix: &str) -> Result<Self> {
        TlsSources::from_environment(prefix)?.parse(prefix)
    }

    pub(crate) fn has_ca(&self) -> bool {
        !self.authorities.is_empty()
    }

    pub(crate) fn is_set(&self) -> bool {
        self.has_ca() || self.identity.is_some()
    }

    pub(crate) fn ca_pem(&self) -> Result<String> {
        to_pem(&self.authorities)
    }

    /// Verifies the chain and the host name.
    pub(crate) fn openssl(&self) -> Result<SslConnectorBuilder, ErrorStack> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        builder.set_min_proto_version(Some(SslVersion::TLS1_2))?;
        if self.has_ca() {
            let mut store = X509StoreBuilder::new()?;
            self.authorities.iter().try_for_each(|authority| store.add_cert(authority.clone()))?;
            builder.set_cert_store(store.build());
        }
        if let Some(Identity { chain, key }) = &self.identity {
            builder.set_certificate(&chain[0])?;
            chain[1..].iter().try_for_each(|link| builder.add_extra_chain_cert(link.clone()))?;
            builder.set_private_key(key)?;
        }
        Ok(builder)
    }

    /// The same, for the HTTP clients.
    pub fn connector(&self) -> Result<native_tls::TlsConnector> {
        let mut builder = native_tls::TlsConnector::builder();
        builder
            .min_protocol_version(Some(native_tls::Protocol::Tlsv12))
            .disable_built_in_roots(self.has_ca());
        for authority in &self.authorities {
            let der = authority.to_der().map_err(unusable)?;
            builder.add_root_certificate(native_tls::Certificate::from_der(&der).map_err(unusable)?);
        }
        if let Some(identity) = &self.identity {
            let (chain, key) = (identity.chain_pem()?, identity.key_pem()?);
            let identity = native_tls::Identity::from_pkcs8(chain.as_bytes(), key.expose_secret().as_bytes());
            builder.identity(identity.map_err(unusable)?);
        }
        builder.build().map_err(unusable)
    }
}

/// Puts OpenSSL's account of a failed handshake into plain words. `prefix` is that of the server's variables.
pub fn tls_failure(text: &str, prefix: &str) -> Option<Error> {
    let found = |marks: &[&'static str]| marks.iter().copied().find(|mark| text.contains(mark));
    let refused = |cause: &str, mend: String| Some(Error::refused(cause, mend));
    if found(&["hostname mismatch", "IP address mismatch"]).is_some() {
        refused(
            "the server's certificate is for another host name",
            "connect by a name that the certificate lists, or issue one for this name".to_owned(),
        )
    } else if let Some(when) = found(&["certificate has expired", "certificate is not yet valid"]) {
        refused(&format!("the server's {when}"), "renew it, or set this machine's clock".to_owned())
    } else if text.contains("certificate verify failed") {
        refused(
            "the server's certificate is not signed by a trusted CA",
            format!("set {prefix}_CA_FILE to the root certificate of the CA that signed it"),
        )
    } else if let Some(alert) = found(&[
        "alert unknown ca",
        "alert certificate required",
        "alert bad certificate",
        "alert certificate unknown",
        "alert certificate expired",
        "alert certificate revoked",
    ]) {
        refused(
            &format!("the server wants a client certificate that it trusts (TLS {alert})"),
            format!("set {prefix}_CERT_FILE and {prefix}_KEY_FILE to one from the CA that it trusts"),
        )
    } else if found(&["wrong version number", "packet length too long"]).is_some() {
        refused("that port does not speak TLS", "connect to the server's TLS port".to_owned())
    } else {
        None
    }
}
