//! `shunt doctor`: what stands between a program and acceleration, and the fix for each thing.

mod card;
mod findings;
mod host;
mod network;
mod policy;
mod process;

use std::io::Write;

use anyhow::{Result, bail};
use shunt_settings::Settings;

use findings::Findings;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Explain this process instead of checking the host
    #[arg(short, long)]
    pid: Option<u32>,
    /// Check this interface; may be repeated [default: SHUNT_INTERFACES, or all]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',', conflicts_with = "pid")]
    interface: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let mut findings = Findings::default();
        if let Some(pid) = self.pid {
            process::check(pid, &mut findings)?;
        } else {
            let mut parsed = Settings::parse(std::env::vars_os());
            if !self.interface.is_empty() {
                parsed.settings.interfaces = self.interface;
            }
            host::check(&parsed, &mut findings)?;
            network::check(&parsed.settings, &mut findings);
            policy::check(&parsed.settings, &mut findings);
        }
        let report = if self.json { findings.as_json() } else { findings.as_text() };
        std::io::stdout().write_all(report.as_bytes())?;
        match findings.problems() {
            0 => Ok(()),
            1 => bail!("found 1 problem"),
            count => bail!("found {count} problems"),
        }
    }
}
