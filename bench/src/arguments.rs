//! Parsers for the values of flags.

use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;

pub fn at_least(least: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..)
}

pub fn duration(text: &str, unit_seconds: f64) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(
        text.parse::<f64>()? * unit_seconds,
    )?)
}
