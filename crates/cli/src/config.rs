//! `shunt config`: the settings as the library would see them.

use std::fmt::Write as _;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::{Map, json};
use shunt_settings::{AppliedOption, DEFINITIONS, Parsed, Rules, Settings};

use crate::exit::Exit;
use crate::table::Table;
use crate::{library, manual};

#[derive(clap::Args)]
#[group(multiple = false)]
pub(crate) struct Arguments {
    /// Check a rules file, or a file of NAME=value lines, and print what it means
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the library's path, for LD_PRELOAD
    #[arg(long)]
    library: bool,
    /// Print the manual of settings
    #[arg(long)]
    markdown: bool,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let (report, mistakes) = if let Some(path) = &self.check {
            check(path)
        } else if self.library {
            (format!("{}\n", library::find()?.display()), Vec::new())
        } else if self.markdown {
            (manual::settings_page(), Vec::new())
        } else {
            let parsed = Settings::parse(std::env::vars_os());
            (if self.json { as_json(&parsed) } else { as_text(&parsed) }, mistakes(&parsed))
        };
        std::io::stdout().write_all(report.as_bytes())?;
        if !mistakes.is_empty() {
            bail!(Exit::usage(mistakes.join("\n")));
        }
        Ok(())
    }
}

/// Everything that would make `shunt run` refuse these settings.
pub(crate) fn mistakes(parsed: &Parsed) -> Vec<String> {
    let rules = Rules::load(&parsed.settings, "").err().map(|error| error.to_string());
    parsed.warnings.iter().map(ToString::to_string).chain(rules).collect()
}

fn rules_file(settings: &Settings) -> Option<String> {
    Some(Rules::load(settings, "").ok()?.file()?.display().to_string())
}

fn as_text(parsed: &Parsed) -> String {
    let mut table = Table::new(&["SETTING", "VALUE", "FROM"]);
    for definition in DEFINITIONS {
        let value = Some((definition.show)(&parsed.settings)).filter(|value| !value.is_empty());
        let source = parsed.source(definition).to_string();
        table.row([definition.name.into(), value.unwrap_or("-".into()), source]);
    }
    let mut text = table.to_string();
    if let Some(file) = rules_file(&parsed.settings) {
        let _ = writeln!(text, "\nRules come from {file}.");
    }
    if !parsed.vma_options.is_empty() {
        text += "\nThese work as in libvma, without a setting:\n";
    }
    for AppliedOption { option, value, origin } in &parsed.vma_options {
        let (value, help) = (value.escape_debug(), option.help.replace('`', ""));
        let _ = writeln!(text, "  {}={value}, from {origin}: {help}", option.name);
    }
    if !parsed.ignored.is_empty() {
        text += "\nThese have no effect:\n";
    }
    for ignored in &parsed.ignored {
        let _ = writeln!(text, "  {}: {}", ignored.variable.escape_debug(), ignored.why);
    }
    text
}

fn as_json(parsed: &Parsed) -> String {
    let settings = DEFINITIONS.iter().map(|it| {
        let (value, source) = ((it.show)(&parsed.settings), parsed.source(it).to_string());
        (it.name.to_owned(), json!({ "value": value, "from": source }))
    });
    let ignored = parsed.ignored.iter().map(|it| (it.variable.clone(), it.why.into()));
    let vma_options = parsed.vma_options.iter().map(|AppliedOption { option, value, origin }| {
        (option.name.to_owned(), json!({ "value": value, "from": origin }))
    });
    let report = json!({
        "settings": settings.collect::<Map<_, _>>(),
        "rules_file": rules_file(&parsed.settings),
        "libvma": vma_options.collect::<Map<_, _>>(),
        "no_effect": ignored.collect::<Map<_, _>>(),
        "mistakes": mistakes(parsed),
    });
    format!("{report}\n")
}

/// What the file means, and its mistakes.
fn check(path: &Path) -> (String, Vec<String>) {
    let text = match Rules::file_text(path) {
        Ok(text) => text,
        Err(error) => return (String::new(), vec![error.to_string()]),
    };
    let statements = (1..).zip(text.lines().map(str::trim));
    let statements: Vec<_> =
        statements.filter(|(_, it)| !it.is_empty() && !it.starts_with('#')).collect();
    let Some((_, first)) = statements.first() else {
        return ("# The file has no rules and no variables.\n".into(), Vec::new());
    };
    let (report, mistakes) = if assignment(first).is_some() {
        check_variables(&statements)
    } else {
        let mut rules = Rules::default();
        let mistake = rules.extend(&text).err().map(|error| error.to_string());
        (rules.to_string(), mistake.into_iter().collect())
    };
    (report, mistakes.iter().map(|mistake| format!("{}: {mistake}", path.display())).collect())
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let name = name.trim();
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some((name, value))
}

fn check_variables(lines: &[(usize, &str)]) -> (String, Vec<String>) {
    let mut mistakes = Vec::new();
    for (number, line) in lines {
        // systemd and Docker take the comment for part of the value.
        if (line.contains(" #") || line.contains("\t#")) && !line.ends_with(['"', '\'']) {
            mistakes.push(format!("line {number}: a comment needs a line of its own"));
            continue;
        }
        match assignment(line).map(|pair| Settings::parse([pair]).warnings) {
            Some(warnings) => {
                mistakes.extend(warnings.iter().map(|it| format!("line {number}: {it}")))
            }
            None => mistakes.push(format!("line {number}: expected NAME=value")),
        }
    }
    let parsed = Settings::parse(lines.iter().filter_map(|(_, line)| assignment(line)));
    mistakes.extend(Rules::load(&parsed.settings, "").err().map(|error| error.to_string()));
    (as_text(&parsed), mistakes)
}
