//! Django and Rails, with their own migration tools, see the same with capture as without.

use std::path::{Path, PathBuf};

use tidemark_tests::{Pipeline, assert_mentions, install};
use tokio::process::Command;

use crate::{ISOLATION_LEVELS, streams};

async fn transcript(
    program: &[PathBuf],
    database: &Pipeline,
    release: &str,
    isolation: &str,
    action: &str,
) -> String {
    let output = Command::new(&program[0])
        .args(&program[1..])
        .args([&database.direct.postgres, isolation, action])
        .current_dir(database.folder())
        .envs([("SHOP_RELEASE", Path::new(release)), ("PYTHONPATH", &clients())])
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn clients() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("clients")
}

async fn sees_the_same(program: &[PathBuf], alters_triggers: bool) {
    let (captured, twin) = tokio::join!(Pipeline::new(), Pipeline::new());
    let both = async |release, isolation, action| {
        let (with, without) = tokio::join!(
            transcript(program, &captured, release, isolation, action),
            transcript(program, &twin, release, isolation, action)
        );
        assert!(!with.is_empty());
        assert_eq!(with, without, "release {release}, {isolation}: {action}");
    };
    both("1", ISOLATION_LEVELS[0], "migrate").await;
    captured.init(&streams(&["shop_customer", "shop_order"])).await;
    let _run = captured.start(&["run"]);
    both("1", ISOLATION_LEVELS[0], "work").await;
    both("2", ISOLATION_LEVELS[0], "migrate").await;
    for isolation in ISOLATION_LEVELS {
        both("2", isolation, "work").await;
    }
    if alters_triggers {
        assert_mentions(&captured.refused(&["wait"]).await, &["tidemark init"]);
        captured.ok(&["init"]).await;
    }
    captured.wait().await;
    captured.assert_equal("shop_customer", "id, email").await;
    captured.assert_equal("shop_order", "id, customer_id, total").await;
}

#[tokio::test]
async fn django() {
    sees_the_same(&[install("django").await.join("bin/python"), "-Bm".into(), "shop".into()], false).await;
}

#[tokio::test]
async fn rails() {
    sees_the_same(&[install("rails").await.join("ruby"), clients().join("shop.rb")], true).await;
}
