//! A private CA with a server and clients, and a second CA that nobody trusts.

use std::path::Path;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::symm::Cipher;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};
use tempfile::TempDir;

use crate::support::{KEY_PASSWORD, USERS, password};

struct Issued {
    certificate: X509,
    key: PKey<Private>,
}

/// Without an issuer it is a CA. Any other is valid for 127.0.0.1, and so not for `localhost`.
fn issue(name: &str, issuer: Option<&Issued>) -> Result<Issued, ErrorStack> {
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
    let mut subject = X509Name::builder()?;
    subject.append_entry_by_nid(Nid::COMMONNAME, name)?;
    let (subject, mut builder) = (subject.build(), X509::builder()?);
    builder.set_version(2)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&subject)?;
    builder.set_issuer_name(issuer.map_or(&subject, |issuer| issuer.certificate.subject_name()))?;
    builder.set_not_before(&*Asn1Time::from_unix(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(2)?)?;
    builder.set_pubkey(&key)?;
    let extension = match issuer {
        None => BasicConstraints::new().critical().ca().build()?,
        Some(_) => {
            SubjectAlternativeName::new().ip("127.0.0.1").build(&builder.x509v3_context(None, None))?
        }
    };
    builder.append_extension(extension)?;
    builder.sign(issuer.map_or(&key, |issuer| &issuer.key), MessageDigest::sha256())?;
    Ok(Issued { certificate: builder.build(), key })
}

/// A folder as `scripts/server KIND secure` takes it, with the clients' files beside the server's.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
        let (ca, other) = (issue("Test CA", None).unwrap(), issue("Other CA", None).unwrap());
        let client = issue("certified", Some(&ca)).unwrap();
        for (name, issued) in [
            ("server", &issue("server", Some(&ca)).unwrap()),
            ("stranger", &issue("certified", Some(&other)).unwrap()),
            ("client", &client),
            ("ca", &ca),
            ("other-ca", &other),
        ] {
            write(&format!("{name}.crt"), &issued.certificate.to_pem().unwrap());
            write(&format!("{name}.key"), &issued.key.private_key_to_pem_pkcs8().unwrap());
        }
        // The older layout of a key, which not every library reads.
        let locked = client.key.ec_key().unwrap();
        let locked = locked.private_key_to_pem_passphrase(Cipher::aes_256_cbc(), KEY_PASSWORD.as_bytes());
        write("locked.key", &locked.unwrap());
        write("bundle.crt", &[other, ca].map(|issued| issued.certificate.to_pem().unwrap()).concat());
        write("users", USERS.map(|user| format!("{user} {}\n", password(user))).concat().as_bytes());
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> String {
        self.folder().join(name).to_string_lossy().into_owned()
    }
}
