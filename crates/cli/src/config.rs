//! `shunt config`: the settings as the library would see them.

use std::fmt::Write as _;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Map, json};
use shunt_settings::{AppliedOption, DEFINITIONS, Parsed, Rules, RulesError, Settings, assignment};

use crate::exit::Exit;
use crate::table::Table;
use crate::{library, manual};

#[derive(clap::Args)]
#[group(multiple = false)]
pub(crate) struct Arguments {
    /// Check a rules file, or a file of NAME=value lines not named *.conf, and print what it means
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
    /// Check a file of NAME=value lines, whatever its name
    #[arg(long, value_name = "FILE")]
    check_variables: Option<PathBuf>,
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
        let (report, review) = if let Some(path) = &self.check {
            check(path, &file_text(path)?)
        } else if let Some(path) = &self.check_variables {
            check_variables(path, &file_text(path)?)
        } else if self.library {
            (format!("{}\n", library::find()?.display()), Review::default())
        } else if self.markdown {
            (manual::settings_page(), Review::default())
        } else {
            let parsed = Settings::parse(std::env::vars_os());
            let review = Review::of(&parsed);
            (if self.json { as_json(&parsed, &review) } else { as_text(&parsed) }, review)
        };
        std::io::stdout().write_all(report.as_bytes())?;
        review.conclude()
    }
}

/// What is amiss in some settings and their rules file. `shunt config` and `shunt run` both judge
/// by it, so that one accepts what the other does.
#[derive(Default)]
pub(crate) struct Review {
    /// These stop `shunt run`.
    mistakes: Vec<String>,
    /// These are valid, but cannot be what the user meant.
    warnings: Vec<String>,
}

impl Review {
    pub(crate) fn of(parsed: &Parsed) -> Self {
        let mut review = Self::of_rules(&Rules::load(&parsed.settings, ""));
        review.mistakes.splice(..0, parsed.warnings.iter().map(ToString::to_string));
        let hiding = parsed.ignored.iter().filter(|it| it.hides_settings);
        review.warnings.extend(hiding.map(|it| format!("{}: {}", it.variable, it.why)));
        review
    }

    fn of_rules(rules: &Result<Rules, RulesError>) -> Self {
        match rules {
            Ok(rules) => Self { warnings: rules.unreachable_groups(), ..Self::default() },
            Err(error) => Self { mistakes: vec![error.to_string()], ..Self::default() },
        }
    }

    /// Prints the warnings, and fails with the mistakes.
    pub(crate) fn conclude(self) -> Result<()> {
        self.warnings.iter().for_each(|warning| eprintln!("shunt: warning: {warning}"));
        ensure!(self.mistakes.is_empty(), Exit::usage(self.mistakes.join("\n")));
        Ok(())
    }
}

/// Everything that would make `shunt run` refuse these settings.
pub(crate) fn mistakes(parsed: &Parsed) -> Vec<String> {
    Review::of(parsed).mistakes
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

fn as_json(parsed: &Parsed, review: &Review) -> String {
    let settings = DEFINITIONS.iter().map(|it| {
        let (value, source) = ((it.show)(&parsed.settings), parsed.source(it).to_string());
        (it.name.to_owned(), json!({ "value": value, "from": source }))
    });
    let ignored = parsed.ignored.iter().map(|it| (it.variable.clone(), it.why.clone().into()));
    let vma_options = parsed.vma_options.iter().map(|AppliedOption { option, value, origin }| {
        (option.name.to_owned(), json!({ "value": value, "from": origin }))
    });
    let report = json!({
        "settings": settings.collect::<Map<_, _>>(),
        "rules_file": rules_file(&parsed.settings),
        "libvma": vma_options.collect::<Map<_, _>>(),
        "no_effect": ignored.collect::<Map<_, _>>(),
        "mistakes": review.mistakes,
        "warnings": review.warnings,
    });
    format!("{report}\n")
}

fn file_text(path: &Path) -> Result<String, Exit> {
    Rules::file_text(path).map_err(|error| Exit::usage(error.to_string()))
}

/// The numbered lines that are neither empty nor comments. systemd also starts a comment with `;`.
fn statements(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', ';']))
}

/// What a file of either kind means, and what is amiss in it.
fn check(path: &Path, text: &str) -> (String, Review) {
    let starts_with_variable = statements(text).next().and_then(|it| assignment(it.1)).is_some();
    if starts_with_variable && !is_meant_for_rules(path) {
        let (report, review) = check_variables(path, text);
        let kind = "# This is a file of variables for the environment. It is not a rules file.";
        return (format!("{kind}\n{report}"), review);
    }
    let rules = Rules::default().with_file(path, text);
    let mut review = Review::of_rules(&rules);
    if starts_with_variable {
        review.mistakes.push("if it is not a rules file, check it with --check-variables".into());
    }
    let report = match rules.map(|rules| rules.to_string()) {
        Ok(rules) if rules.is_empty() => "# The file has no rules and no variables.\n".into(),
        report => report.unwrap_or_default(),
    };
    (report, review)
}

/// Whether the file is named like a rules file or a copy of one, or is the one in force.
fn is_meant_for_rules(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let settings = Settings::parse(std::env::vars_os()).settings;
    let in_force = Rules::path(&settings).and_then(|it| it.canonicalize().ok());
    name.split('.').skip(1).any(|extension| extension == "conf")
        || in_force.is_some() && in_force == path.canonicalize().ok()
}

fn check_variables(path: &Path, text: &str) -> (String, Review) {
    let mut parsed = Settings::parse(statements(text).filter_map(|(_, line)| assignment(line)));
    // Wrong values are reported line by line instead, which gives each its place.
    parsed.warnings.clear();
    let mut review = Review::of(&parsed);
    let mistakes = statements(text).flat_map(|(number, line)| {
        let locate = move |mistake| format!("{}: line {number}: {mistake}", path.display());
        line_mistakes(line).into_iter().map(locate)
    });
    review.mistakes.splice(..0, mistakes);
    (as_text(&parsed), review)
}

fn line_mistakes(line: &str) -> Vec<String> {
    // systemd and Docker take the comment for part of the value.
    if (line.contains(" #") || line.contains("\t#")) && !line.ends_with(['"', '\'']) {
        return vec!["a comment needs a line of its own".into()];
    }
    match assignment(line) {
        Some(pair) => Settings::parse([pair]).warnings.iter().map(ToString::to_string).collect(),
        None => vec!["expected NAME=value".into()],
    }
}
