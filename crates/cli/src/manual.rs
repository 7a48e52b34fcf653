//! Documentation that is generated: completions, man pages and docs/settings.md.

use std::fmt::Write as _;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_mangen::roff::{Roff, bold, roman};
use shunt_settings::{
    DEFINITIONS, Effect, LibvmaVariable, Profile, Settings, VMA_OPTIONS, libvma_variables,
};

use crate::Command;

const INTRODUCTION: &str = include_str!("settings-introduction.md");

pub(crate) fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "shunt", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// A page for each subcommand, and shunt(1) with every setting.
pub(crate) fn write_pages(directory: &Path) -> Result<()> {
    let defaults = Settings::default();
    let mut environment = Roff::new();
    environment.control("SH", ["ENVIRONMENT"]);
    for definition in DEFINITIONS {
        let default = Some((definition.show)(&defaults)).filter(|value| !value.is_empty());
        let default = default.map_or(String::new(), |value| format!(" Default: {value}."));
        let help = definition.help.replace('`', "");
        environment.control("TP", []).text([bold(definition.name)]);
        environment.text([roman(format!("{help} Takes {}.{default}", (definition.expects)()))]);
    }
    let write = || {
        std::fs::create_dir_all(directory)?;
        clap_mangen::generate_to(Command::command(), directory)?;
        let mut page = std::fs::File::options().append(true).open(directory.join("shunt.1"))?;
        page.write_all(environment.to_roff().as_bytes())
    };
    write().with_context(|| format!("cannot write into {}", directory.display()))
}

pub(crate) fn settings_page() -> String {
    [INTRODUCTION.into(), settings_tables(), profiles_table(), libvma_table()].concat()
}

fn settings_tables() -> String {
    let (defaults, mut page) = (Settings::default(), String::new());
    for topic in DEFINITIONS.chunk_by(|one, next| one.topic == next.topic) {
        let _ = writeln!(page, "\n## {}\n", topic[0].topic);
        page += "| Variable | Default | Takes | Meaning |\n|---|---|---|---|\n";
        for it in topic {
            let (default, takes) = ((it.show)(&defaults), (it.expects)());
            let _ = writeln!(page, "| `{}` | {default} | {takes} | {} |", it.name, it.help);
        }
    }
    page
}

fn profiles_table() -> String {
    let mut page = String::from("\n## Profiles\n\n| `SHUNT_PROFILE` | Presets |\n|---|---|\n");
    for profile in [Profile::Latency, Profile::Throughput, Profile::Efficient] {
        let presets = profile.presets().iter().map(|(name, value)| format!("`{name}={value}`"));
        let _ = writeln!(page, "| `{profile}` | {} |", presets.collect::<Vec<_>>().join(", "));
    }
    page
}

fn libvma_table() -> String {
    let mut page = String::from(
        "\n## libvma's variables\n\nEach name takes the prefix `VMA_` or `XLIO_`. \
             [Migrating](migrating.md) says how they are read.\n\n| Variables | Effect |\n|---|---|\n",
    );
    let help =
        |name| VMA_OPTIONS.iter().find(|option| option.name == name).map(|option| option.help);
    let (setting, ignored): (Vec<_>, Vec<_>) =
        libvma_variables().partition(|it| !matches!(it.effect, Effect::Nothing(_)));
    let rows = |page: &mut String, variables: &[LibvmaVariable]| {
        for alike in variables.chunk_by(|one, next| one.effect == next.effect) {
            let names: Vec<_> = alike.iter().map(|it| format!("`{}`", it.name)).collect();
            let effect = match (alike[0].effect, help(alike[0].name)) {
                (Effect::Sets(setting), Some(help)) => format!("`{setting}`. {help}"),
                (Effect::Sets(setting), None) => format!("`{setting}`"),
                (Effect::Indirect(how), _) => how.into(),
                (Effect::Nothing(why), _) => format!("None. {why}"),
            };
            let _ = writeln!(page, "| {} | {effect} |", names.join(", "));
        }
    };
    rows(&mut page, &setting);
    for option in
        VMA_OPTIONS.iter().filter(|option| setting.iter().all(|it| it.name != option.name))
    {
        let _ = writeln!(page, "| `{}` | {} |", option.name, option.help);
    }
    rows(&mut page, &ignored);
    page
}
