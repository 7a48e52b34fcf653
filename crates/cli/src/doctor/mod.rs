//! `shunt doctor`: what stands between a program and acceleration, and the fix for each thing.

mod card;
mod host;
mod network;
mod process;

use std::io::Write;

use anyhow::{Result, bail};
use serde_json::json;
use shunt_settings::Settings;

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Ok,
    /// Worth knowing, and no obstacle.
    Note,
    /// Some traffic stays on the kernel.
    Warning,
    /// Nothing is accelerated until it is fixed.
    Problem,
}

impl Level {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

struct Finding {
    level: Level,
    /// A name that scripts can rely on.
    check: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Finding { level: Level::Ok, check, message: message.into(), fix: None });
    }

    fn add(
        &mut self,
        level: Level,
        check: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.0.push(Finding { level, check, message: message.into(), fix: Some(fix.into()) });
    }

    fn as_text(&self) -> String {
        let lines = self.0.iter().map(|Finding { level, message, fix, .. }| {
            let fix = fix.as_ref().map_or(String::new(), |fix| format!("{:9}fix: {fix}\n", ""));
            format!("{:9}{}\n{fix}", level.name(), message.replace(char::is_control, "?"))
        });
        lines.collect()
    }

    fn as_json(&self) -> String {
        let findings = self.0.iter().map(|Finding { level, check, message, fix }| {
            json!({ "level": level.name(), "check": check, "message": message, "fix": fix })
        });
        format!("{}\n", json!({ "findings": findings.collect::<Vec<_>>() }))
    }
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
        }
        let report = if self.json { findings.as_json() } else { findings.as_text() };
        std::io::stdout().write_all(report.as_bytes())?;
        match findings.0.iter().filter(|finding| finding.level == Level::Problem).count() {
            0 => Ok(()),
            1 => bail!("found 1 problem"),
            count => bail!("found {count} problems"),
        }
    }
}

/// The value of `name` in a file such as `/proc/meminfo`, without any unit.
fn proc_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_whitespace().next()
}
