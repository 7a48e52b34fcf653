//! `shunt stats`, and the other views of the same counters.

mod cells;
mod csv;
mod json;
mod netstat;
mod prometheus;
mod scrape;
mod source;
mod terminal;
mod text;
pub(crate) mod top;
pub(crate) mod vma;

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use shunt_stats::Snapshot;

pub(crate) use cells::reason_name;
use cells::unix_time;
pub(crate) use source::Selection;
use source::{Rates, period};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON, one line for each report
    #[arg(long, group = "format")]
    json: bool,
    /// Print CSV, one row for each socket
    #[arg(long, group = "format")]
    csv: bool,
    /// Print Prometheus's text format
    #[arg(long, group = "format", conflicts_with = "interval")]
    prometheus: bool,
    /// Serve Prometheus's format over HTTP; a bare port is on loopback
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "9723",
          value_parser = scrape::listen_address, conflicts_with_all = ["json", "csv", "interval", "zero"])]
    listen: Option<SocketAddr>,
    /// Report again and again, such as every 1 or 500ms; the text shows rates
    #[arg(short, long, value_name = "SECONDS", value_parser = period)]
    interval: Option<Duration>,
    /// Stop after this many reports
    #[arg(short, long, requires = "interval")]
    count: Option<u64>,
    /// Count from now on, for every later reader but Prometheus
    #[arg(short, long)]
    zero: bool,
    /// Show every counter of every socket
    #[arg(short, long)]
    verbose: bool,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        if let Some(address) = self.listen {
            return scrape::serve(address, self.selection, self.verbose);
        }
        if self.zero {
            self.selection.zero()?;
        }
        let mut out = std::io::stdout().lock();
        if self.prometheus {
            let report = prometheus::report(self.selection.since_start()?, self.verbose)?;
            return Ok(out.write_all(report.as_bytes())?);
        }
        if self.csv {
            out.write_all(csv::heading()?.as_bytes())?;
        }
        let wants_rates = self.interval.is_some() && !self.json && !self.csv;
        let mut rates = wants_rates.then(|| Rates::start(&self.selection)).transpose()?;
        for round in 0..self.interval.map_or(1, |_| self.count.unwrap_or(u64::MAX)) {
            if let Some(interval) = self.interval.filter(|_| round > 0 || wants_rates) {
                std::thread::sleep(interval);
            }
            let report = match &mut rates {
                Some(rates) => self.text(&rates.next(&self.selection)?, "/s") + "\n",
                None if self.json => json::report(&self.selection.since_zero()?, unix_time()),
                None if self.csv => csv::rows(&self.selection.since_zero()?, unix_time())?,
                None => self.text(&self.selection.since_zero()?, ""),
            };
            out.write_all(report.as_bytes())?;
        }
        Ok(())
    }

    fn text(&self, snapshots: &[Snapshot], per: &str) -> String {
        match snapshots {
            [] => self.selection.nobody() + "\n",
            _ => text::report(snapshots, per, self.verbose),
        }
    }
}
