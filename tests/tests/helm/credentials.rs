//! A private CA, in a folder as `scripts/server KIND secure` takes it.

use std::net::Ipv4Addr;
use std::path::Path;

use tempfile::TempDir;
use tokio::process::Command;

use crate::tools::{run, succeeded};

pub struct Credentials(TempDir);

pub fn password(user: &str) -> String {
    format!("password-of-{user}")
}

impl Credentials {
    pub async fn new(server: Ipv4Addr, users: &[String]) -> Self {
        let credentials = Self(TempDir::new().unwrap());
        credentials.certify("ca", "-addext basicConstraints=critical,CA:TRUE").await;
        credentials
            .certify("server", &format!("-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:{server}"))
            .await;
        let lines: String = users.iter().map(|user| format!("{user} {}\n", password(user))).collect();
        std::fs::write(credentials.folder().join("users"), lines).unwrap();
        credentials
    }

    /// Writes `NAME.crt` and `NAME.key`.
    async fn certify(&self, name: &str, options: &str) {
        let line = format!(
            "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes
             -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        );
        succeeded(
            run(Command::new("openssl").args(line.split_whitespace()).current_dir(self.folder())).await,
        );
    }

    /// A client's certificate and key.
    pub async fn issue(&self, user: &str) -> [String; 2] {
        self.certify(user, "-CA ca.crt -CAkey ca.key -addext extendedKeyUsage=clientAuth").await;
        ["crt", "key"].map(|part| self.read(&format!("{user}.{part}")))
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder().join(file)).unwrap()
    }
}
