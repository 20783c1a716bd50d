//! The programs that `scripts/install` provides.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tempfile::TempDir;
use tidemark_tests::Output;
use tokio::process::Command;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests are in the repository")
}

pub fn binary() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.ancestors().nth(2).expect("tests are built under target/PROFILE/deps").join("tidemark")
}

pub fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

pub async fn run(command: &mut Command) -> Output {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await.expect("the program exists");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert_eq!(output.code, 0, "{}", output.text());
    output.stdout
}

/// The folder of `name`'s programs.
pub async fn install(name: &str) -> PathBuf {
    succeeded(run(Command::new(repository().join("scripts/install")).arg(name)).await).trim().into()
}

/// A Helm that knows of no cluster but the one that it was given, and has none of the user's settings.
pub struct Helm {
    program: PathBuf,
    home: TempDir,
}

impl Helm {
    pub const CHART: &str = "helm/tidemark";

    /// `version` is `helm` or `helm3`. With an empty `kubeconfig` it can only lint and render.
    pub async fn new(version: &str, kubeconfig: &str) -> Self {
        let helm = Self { program: install(version).await.join("helm"), home: TempDir::new().unwrap() };
        helm.file("kubeconfig", kubeconfig);
        helm
    }

    /// Writes a file for a command to read, and returns its path.
    pub fn file(&self, name: &str, content: impl ToString) -> String {
        let path = self.home.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content.to_string()).unwrap();
        path.to_string_lossy().into_owned()
    }

    pub async fn run(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(&self.program);
        command.env_clear().env("HOME", self.home.path()).current_dir(repository());
        run(command.arg("--kubeconfig").arg(self.home.path().join("kubeconfig")).args(arguments)).await
    }
}
