//! What a run found, as tables, JSON and a chart.

mod chart;
mod findings;
mod overload;
mod server;
mod table;
mod units;

use std::{fs, path::Path};

use anyhow::{Context, Result};

pub use self::{
    findings::{Goal, Report, Row, ratio},
    overload::{Bystander, Endings, Overload},
    server::{Mode, Server},
    units::{MIB, time},
};

impl Report {
    /// Prints the tables, and saves them with the JSON and the chart as `folder/name.*`.
    pub fn publish(&self, folder: &Path, name: &str) -> Result<()> {
        let tables = table::render(self);
        println!("{tables}");
        let save = || {
            fs::create_dir_all(folder)?;
            let file = folder.join(name);
            fs::write(file.with_extension("md"), tables)?;
            fs::write(
                file.with_extension("json"),
                serde_json::to_string_pretty(self)?,
            )?;
            let chart = file.with_extension("svg");
            match chart::render(self)? {
                Some(svg) => fs::write(chart, svg)?,
                // An earlier run's chart would pass for this one's.
                None if chart.exists() => fs::remove_file(chart)?,
                None => {}
            }
            eprintln!("saved as {}.*", file.display());
            anyhow::Ok(())
        };
        save().with_context(|| format!("saving the results in {}", folder.display()))
    }
}
