//! Parsers for the values of flags.

use std::time::Duration;

use anyhow::Result;
use clap::{ValueEnum, builder::RangedU64ValueParser};

/// What the command line calls it.
pub fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map(|it| it.get_name().to_owned()).unwrap_or_default()
}

pub fn at_least(least: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..)
}

pub fn duration(text: &str, unit_seconds: f64) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(
        text.parse::<f64>()? * unit_seconds,
    )?)
}
