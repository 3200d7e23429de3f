//! Logs, on standard error.

use std::io::IsTerminal;

use anyhow::{Context, ensure};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, clap::Args)]
pub struct LogArgs {
    /// How each line of the log is written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    logging_format: Format,
    /// error, warn, info or debug; or by module, as in info,kubeveil=debug
    #[arg(long, value_name = "FILTER", env = "RUST_LOG", default_value = "info")]
    log_level: String,
}

/// Modules that `text` does not name are at `info`, unless it says otherwise.
fn filter(text: &str) -> anyhow::Result<EnvFilter> {
    let directives = text.split(',').map(str::trim).filter(|it| !it.is_empty());
    // A word that is no level would be taken for a module, and a typo would go unnoticed.
    for word in directives.clone().filter(|it| !it.contains('=')) {
        ensure!(
            word.parse::<LevelFilter>().is_ok(),
            "{word:?} is none of error, warn, info, debug and MODULE=LEVEL"
        );
    }
    let directives: Vec<_> = std::iter::once("info").chain(directives).collect();
    Ok(EnvFilter::try_new(directives.join(","))?)
}

impl LogArgs {
    pub fn is_json(&self) -> bool {
        self.logging_format == Format::Json
    }

    pub fn start(&self) -> anyhow::Result<()> {
        let filter = filter(&self.log_level).context("--log-level or RUST_LOG")?;
        let logs = (tracing_subscriber::fmt().with_env_filter(filter)).with_writer(std::io::stderr);
        match self.logging_format {
            Format::Json => logs.json().flatten_event(true).init(),
            Format::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_filter_silences_the_log_by_accident() {
        for (text, meant) in [
            ("", "info"),
            ("WARN", "warn"),
            ("other=error", "other=error,info"),
            ("error, kubeveil=debug", "kubeveil=debug,error"),
        ] {
            assert_eq!(filter(text).unwrap().to_string(), meant);
        }
        for typo in ["warning", "info,verbose", "kubeveil=loud"] {
            assert!(filter(typo).is_err(), "{typo}");
        }
    }
}
