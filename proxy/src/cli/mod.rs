//! The command line.

mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kubeveil_filters::derived::label_value;

use crate::reload::read_config;

/// A caching, filtering proxy between Kubernetes clients and kube-apiserver.
#[derive(Parser)]
#[command(name = "kubeveil", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(Box<serve::Args>),
    /// Check a configuration file, and say where it is wrong
    Check {
        /// The file to check
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print the value that a derived label has for some text, to use in a selector
    LabelValue {
        /// The field's or the annotation's text, such as an image name
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
}

/// Runs the command that the process was started with.
pub fn run() -> ExitCode {
    match execute(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kubeveil: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(args) => block_on(serve::run(*args))?,
        Command::Check { config } => {
            read_config(&config)?;
            println!("{} is valid", config.display());
        }
        Command::LabelValue { text } => println!("{}", label_value(&text)),
    }
    Ok(())
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    // It fails only if one is installed already.
    let _ = crate::server::crypto_provider().install_default();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
