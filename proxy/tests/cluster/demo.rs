//! The lines that `deploy/demo` prints show what it says they show.

use kubeveil_local::{Demo, Scratch};
use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn every_line_of_the_tour_works() {
    // For each step: what it must print, and what it must not.
    let outcomes: [_; Demo::STEPS.len()] = [
        ("kubeveil; hit", "fwd"),
        ("kubeveil; fwd=bypass", "hit"),
        ("node-a", "db-"),
        ("app=web", "example.com/node"),
        ("settings", "draft"),
        ("draft", "settings"),
        ("\ndraft ", "rror"),
        ("because it is being terminated", "created"),
    ];
    let (demo, home) = (
        Demo::start(KUBEVEIL.as_ref()).await.unwrap(),
        Scratch::new().unwrap(),
    );
    for (step, (wanted, unwanted)) in Demo::STEPS.iter().zip(outcomes) {
        let script = format!("exec 2>&1\n{}\n{}", demo.shell_setup(), step.command);
        let printed = run(Command::new("sh").env("HOME", home.path()), &script)
            .await
            .stdout;
        assert!(
            printed.contains(wanted) && !printed.contains(unwanted),
            "{}\n{printed}",
            step.command
        );
    }
}
