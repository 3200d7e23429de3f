//! What `deploy/demo` runs. Its one argument is the kubeveil binary.

use std::path::Path;

use anyhow::{Context, Result, bail};
use kubeveil_local::Demo;

#[tokio::main]
async fn main() -> Result<()> {
    let binary = std::env::args_os().nth(1).context("usage: demo KUBEVEIL")?;
    tokio::select! {
        biased;
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        failed = run(binary.as_ref()) => failed,
    }
}

async fn run(binary: &Path) -> Result<()> {
    println!("Starting etcd, kube-apiserver, kube-controller-manager and kubeveil ...");
    let demo = Demo::start(binary).await?;
    println!(
        "\nkubeveil is serving at {}. Paste these into another terminal:",
        demo.proxy().endpoint().url()
    );
    println!("\n{}", demo.shell_setup());
    for step in Demo::STEPS {
        println!("\n# {}\n{}", step.purpose, step.command);
    }
    println!("\nCtrl-C stops everything.");
    let status = demo.proxy().exited().await?;
    bail!("kubeveil ended with {status}:\n{}", demo.proxy().log_tail())
}
