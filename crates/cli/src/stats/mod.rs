//! `shunt stats`, and the other views of the same counters.

mod advice;
mod bystanders;
mod cells;
mod csv;
mod entry;
mod inventory;
mod json;
mod listing;
mod netstat;
mod prometheus;
mod scrape;
mod servers;
mod source;
mod sums;
mod terminal;
mod text;
pub(crate) mod top;
pub(crate) mod vma;

use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;

use cells::unix_time;
pub(crate) use cells::{reason_name, reason_sentence};
pub(crate) use inventory::network_sockets;
use listing::Listing;
pub(crate) use source::Selection;
use source::{Rates, Since, period};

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
    /// List each of a server's processes and each socket, which the text otherwise sums up
    #[arg(short, long)]
    each: bool,
    /// Sum up servers and like sockets in JSON and CSV, as the text does
    #[arg(short, long, conflicts_with_all = ["each", "prometheus", "listen"])]
    sum: bool,
}

impl Arguments {
    pub(crate) fn run(mut self) -> Result<()> {
        let is_text = !(self.json || self.csv || self.prometheus || self.listen.is_some());
        self.sum |= is_text && !self.each && !self.verbose;
        self.selection.has_descendants = self.sum || self.each;
        if let Some(address) = self.listen {
            return scrape::serve(address, self.selection, self.verbose);
        }
        if self.zero {
            self.selection.zero()?;
        }
        let mut out = BufWriter::new(std::io::stdout().lock());
        if self.prometheus {
            let report = prometheus::report(self.selection.listings(Since::Start)?, self.verbose)?;
            return Ok(out.write_all(report.as_bytes()).and_then(|()| out.flush())?);
        }
        if self.csv {
            csv::write_heading(&mut out)?;
        }
        let wants_rates = self.interval.is_some() && is_text;
        let mut rates = wants_rates.then(|| Rates::start(&self.selection)).transpose()?;
        for round in 0..self.interval.map_or(1, |_| self.count.unwrap_or(u64::MAX)) {
            if let Some(interval) = self.interval.filter(|_| round > 0 || wants_rates) {
                std::thread::sleep(interval);
            }
            let listings = match &mut rates {
                Some(rates) => rates.next(&self.selection)?,
                None => self.selection.listings(Since::Zero)?,
            };
            let listings = if self.sum { sums::sum_up(listings) } else { listings };
            match (self.json, self.csv) {
                (true, _) => json::write(&mut out, &listings, unix_time())?,
                (_, true) => csv::write_rows(&mut out, &listings, unix_time())?,
                _ if wants_rates => writeln!(out, "{}", self.text(&listings, "/s"))?,
                _ => write!(out, "{}", self.text(&listings, ""))?,
            }
            out.flush()?;
        }
        Ok(out.flush()?)
    }

    fn text(&self, listings: &[Listing], per: &str) -> String {
        match listings {
            [] => self.selection.nobody() + "\n",
            _ => text::report(listings, per, self.verbose),
        }
    }
}
