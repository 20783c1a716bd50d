//! What can be asked of the rules, the runbook and the dashboards without a pipeline.

use tempfile::TempDir;
use tidemark_tests::assert_mentions;
use tokio::process::Command;

use crate::dashboards::FOLDER;
use crate::prometheus::RULES;
use crate::tools::{install, read, repository, run, succeeded};

const CASES: &str = "tests/tests/monitoring/alerts.yaml";
const SELECTOR: &str = r#"pipeline=~".+""#;

/// Each alert's name, and the text of its rule.
fn alerts(rules: &str) -> Vec<(&str, &str)> {
    let alerts: Vec<_> = rules.split("- alert: ").skip(1).filter_map(|rule| rule.split_once('\n')).collect();
    assert!(!alerts.is_empty());
    alerts
}

#[tokio::test]
async fn every_alert_is_seen_to_fire_and_to_stay_quiet() {
    let promtool = install("prometheus").await.join("promtool");
    let ask = async |arguments: &[&str]| {
        succeeded(run(Command::new(&promtool).args(arguments).current_dir(repository())).await)
    };
    ask(&["check", "rules", "--lint=all", "--lint-fatal", RULES]).await;
    ask(&["test", "rules", CASES, "tests/tests/monitoring/days.yaml"]).await;

    let (rules, cases) = (read(RULES), read(CASES));
    for (name, _) in alerts(&rules) {
        assert_mentions(
            &cases,
            &[&format!("alertname: {name}, exp_alerts: []"), &format!("alertname: {name}\n")],
        );
    }
}

#[test]
fn every_alert_links_to_commands_and_the_chart_can_narrow_every_selector() {
    let (rules, runbook) = (read(RULES), read("docs/runbook.md"));
    for (name, rule) in alerts(&rules) {
        assert_mentions(rule, &[&format!("runbook_url: docs/runbook.md#{}\n", name.to_lowercase())]);
        let section = runbook.split("\n## ").find(|section| section.lines().next() == Some(name));
        assert_mentions(section.unwrap_or_else(|| panic!("the runbook lacks {name}")), &["```sh"]);
    }
    for line in rules.lines().filter(|line| !line.contains("record:") && !line.contains('#')) {
        assert_eq!(line.matches("tidemark_").count(), line.matches(SELECTOR).count(), "{line}");
    }
}

#[tokio::test]
async fn the_dashboards_are_current_and_fit_grafanas_schema() {
    let python = install("grafana").await.join("bin/python");
    let check = async |folder: &std::path::Path| {
        let mut command = Command::new(&python);
        run(command.args(["-B", "-m", "scripts.dashboards", "check"]).arg(folder).current_dir(repository()))
            .await
    };
    succeeded(check(&repository().join(FOLDER)).await);

    let mistakes = [
        (r#""graphTooltip": 1"#, r#""graphTooltip": 7"#, "7 is not one of"),
        (r#""legendFormat""#, r#""legend_format""#, "'legend_format' is not in the schema"),
        (r#""lineWidth": 1"#, r#""lineWidth": "1""#, "'1' is not float"),
        (r#""graphMode": "none","#, "", "'graphMode' is missing"),
        (r#""rowsps""#, r#""rows/s""#, "'rows/s' is not a unit"),
    ];
    let broken = mistakes
        .iter()
        .fold(read(&format!("{FOLDER}/overview.json")), |text, (right, wrong, _)| text.replace(right, wrong));
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("overview.json"), broken).unwrap();
    let refusal = check(folder.path()).await;
    assert_eq!(refusal.code, 1);
    assert_mentions(&refusal.stderr, &mistakes.map(|(.., fault)| fault));
    assert_mentions(&refusal.stderr, &["overview.json is not what"]);
}
