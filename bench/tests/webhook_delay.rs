//! The scenario that needs most of the proxy's configuration still runs. It takes the proxy that
//! `deploy/test` has built.

use std::process::Command;

use kubeveil_local::Binaries;

#[test]
fn both_webhooks_are_measured() {
    let out = tempfile::tempdir().unwrap();
    let run = Command::new(env!("CARGO_BIN_EXE_kubeveil-bench"))
        .args(["--only=webhook-delay", "--pods=100", "--seconds=0.1"])
        .arg("--etcd")
        .arg(Binaries::default().path("etcd").unwrap())
        .arg("--out")
        .arg(out.path())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&run.stdout);
    assert!(
        run.status.success(),
        "{}",
        String::from_utf8_lossy(&run.stderr)
    );
    for path in ["/route", "/initializers"] {
        assert!(report.contains(&format!("added p50 of {path}")), "{report}");
    }
}
