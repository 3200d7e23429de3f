//! Logs, on standard error.

use std::io::IsTerminal;

use anyhow::Context;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, clap::Args)]
pub struct LogArgs {
    /// How each line of the log is written
    #[arg(
        long,
        alias = "log-format",
        value_name = "FORMAT",
        default_value = "text"
    )]
    logging_format: Format,
    /// error, warn, info or debug; or by module, as in info,kubeveil=debug
    #[arg(long, value_name = "FILTER", env = "RUST_LOG", default_value = "info")]
    log_level: String,
}

impl LogArgs {
    pub fn is_json(&self) -> bool {
        self.logging_format == Format::Json
    }

    pub fn start(&self) -> anyhow::Result<()> {
        let filter = EnvFilter::try_new(&self.log_level).context("--log-level")?;
        let logs = (tracing_subscriber::fmt().with_env_filter(filter)).with_writer(std::io::stderr);
        match self.logging_format {
            Format::Json => logs.json().flatten_event(true).init(),
            Format::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        }
        Ok(())
    }
}
