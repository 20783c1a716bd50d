//! What every way of installing shows: the version, and the completions.

use tidemark_tests::assert_mentions;
use tokio::process::Command;

use crate::tools::{binary, read, run, succeeded};

#[tokio::test]
async fn the_binary_and_the_chart_name_one_version() {
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        succeeded(run(Command::new(binary()).arg("--version")).await),
        format!("tidemark {version}\n")
    );
    assert_mentions(&read("helm/tidemark/Chart.yaml"), &[&format!("\nappVersion: {version}\n")]);
}

#[tokio::test]
async fn bash_completes_a_command_and_its_option_with_no_configuration() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(tidemark recon) COMP_CWORD=1; _tidemark tidemark recon tidemark; echo "${COMPREPLY[*]}"
        COMP_WORDS=(tidemark init --reb) COMP_CWORD=2; _tidemark tidemark --reb init; echo "${COMPREPLY[*]}""#;
    let completed = run(Command::new("bash").args(["-c", script]).arg(binary()).env_clear()).await;
    assert_eq!(succeeded(completed), "reconcile\n--rebuild\n");
}
