//! The hardware and versions that a report's figures belong to.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    process::kibibytes,
    report::{MIB, Report},
};

/// An empty report that describes this machine.
pub fn blank_report() -> Result<Report> {
    let processors = fs::read_to_string("/proc/cpuinfo").context("the harness needs Linux")?;
    let model = processors
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let model = model.unwrap_or(std::env::consts::ARCH);
    let cores = std::thread::available_parallelism()?;
    let memory =
        kibibytes(&fs::read_to_string("/proc/meminfo")?, "MemTotal:").context("no MemTotal")?;
    let gibibytes = memory as f64 / MIB / 1024.0;

    let mut report = Report::default();
    report.describe(
        "arguments",
        std::env::args().skip(1).collect::<Vec<_>>().join(" "),
    );
    report.describe(
        "hardware",
        format_args!("{cores} cores of {model}, {gibibytes:.0} GiB"),
    );
    report.describe(
        "Linux",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    );
    if cfg!(debug_assertions) {
        report.warnings.push("This is a debug build.".to_owned());
    }
    Ok(report)
}

pub fn kubeveil_version(binary: &Path) -> Result<String> {
    let output = Command::new(binary).arg("--version").output();
    let output = output.with_context(|| format!("running {}", binary.display()))?;
    ensure!(
        output.status.success(),
        "{} --version failed",
        binary.display()
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
