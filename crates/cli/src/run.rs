//! `shunt run`: checks the settings, sets the environment, and becomes the program.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use shunt_settings::{Rules, Settings};

use crate::{Exit, executable, library};

type Environment = BTreeMap<OsString, OsString>;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Accelerate this interface; may be repeated [SHUNT_INTERFACES]
    #[arg(short, long, value_name = "NAME")]
    interface: Vec<String>,
    /// auto, mlx5, verbs, packet, xdp or model [SHUNT_DEVICE]
    #[arg(short, long)]
    device: Option<String>,
    /// latency, throughput or efficient [SHUNT_PROFILE]
    #[arg(short, long)]
    profile: Option<String>,
    /// When a socket leaves the kernel: auto, always or never [SHUNT_ADOPT]
    #[arg(long, value_name = "WHEN")]
    adopt: Option<String>,
    /// The rules file, in libvma.conf's grammar [SHUNT_RULES]
    #[arg(long, value_name = "FILE")]
    rules: Option<String>,
    /// Fail rather than run on the kernel [SHUNT_STRICT]
    #[arg(long)]
    strict: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let flags = [
            ("--interface", "SHUNT_INTERFACES", Some(self.interface.join(","))),
            ("--device", "SHUNT_DEVICE", self.device),
            ("--profile", "SHUNT_PROFILE", self.profile),
            ("--adopt", "SHUNT_ADOPT", self.adopt),
            ("--rules", "SHUNT_RULES", self.rules),
            ("--strict", "SHUNT_STRICT", self.strict.then(|| "1".into())),
        ];
        let mut environment: Environment = std::env::vars_os().collect();
        let mut given = BTreeMap::new();
        for (flag, variable, value) in flags {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                environment.insert(variable.into(), value.into());
                given.insert(variable, flag);
            }
        }

        let parsed = Settings::parse(&environment);
        let program = &self.command[0];
        let rules = Rules::load(&parsed.settings, &program.to_string_lossy());
        let mistakes = parsed.warnings.iter().map(|warning| match given.get(&*warning.variable) {
            Some(flag) => format!("{flag}: {}", warning.problem),
            None => warning.to_string(),
        });
        let mistakes: Vec<_> =
            mistakes.chain(rules.as_ref().err().map(ToString::to_string)).collect();
        if !mistakes.is_empty() {
            bail!(Exit(Exit::USAGE, mistakes.join("\n")));
        }
        // The program may change its directory before the library reads the file.
        if let Some(file) = parsed.settings.rules_file.filter(|file| file.is_relative()) {
            environment.insert("SHUNT_RULES".into(), std::path::absolute(file)?.into());
        }

        // The library explains every other reason, but in these cases it never gets to run.
        if let Some(obstacle) =
            executable::resolve(program).and_then(|it| executable::obstacle(&it))
        {
            let message =
                format!("{} {}; {}", program.display(), obstacle.problem(), obstacle.fix());
            if parsed.settings.strict {
                bail!(message);
            }
            eprintln!("shunt: running on the kernel: {message}");
        }
        preload(&library::find()?, &mut environment)?;
        // This process then says why there is no device, and its descendants need not repeat it.
        environment.insert("SHUNT_INTERNAL_LAUNCHED".into(), std::process::id().to_string().into());

        let error = exec(&self.command, &environment);
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        bail!(Exit(status, format!("cannot run {}: {error}", program.display())))
    }
}

/// Puts the library first in `LD_PRELOAD`, in place of any other copy of it.
fn preload(library: &Path, environment: &mut Environment) -> Result<()> {
    let mut prepend = |variable: &str, first: &OsStr, separators: &[u8]| {
        let old = environment.remove(OsStr::new(variable)).unwrap_or_default();
        let others = old.as_bytes().split(|byte| separators.contains(byte)).map(OsStr::from_bytes);
        let others =
            others.filter(|it| !it.is_empty() && !Path::new(it).ends_with(library::FILE_NAME));
        let list: Vec<_> = [first].into_iter().chain(others).collect();
        environment.insert(variable.into(), list.join(OsStr::new(":")));
    };
    let path = library.as_os_str();
    if path.as_bytes().contains(&b':') {
        bail!("the loader cannot preload {}, because its path has a colon", path.display());
    }
    // A space ends an entry of LD_PRELOAD, but not one of the search path.
    match library.parent().filter(|_| path.as_bytes().contains(&b' ')) {
        Some(directory) => {
            prepend("LD_LIBRARY_PATH", directory.as_os_str(), b":");
            prepend("LD_PRELOAD", library::FILE_NAME.as_ref(), b": ");
        }
        None => prepend("LD_PRELOAD", path, b": "),
    }
    Ok(())
}

/// Unlike the standard library's, leaves signal dispositions and the signal mask alone.
fn exec(command: &[OsString], environment: &Environment) -> io::Error {
    let c_string = |text: &OsStr| CString::new(text.as_bytes()).unwrap_or_default();
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let arguments: Vec<_> = command.iter().map(|argument| c_string(argument)).collect();
    let variables: Vec<_> = environment
        .iter()
        .map(|(name, value)| c_string(&[&**name, value].join(OsStr::new("="))))
        .collect();
    let (argv, envp) = (pointers(&arguments), pointers(&variables));
    // SAFETY: both arrays end with a null pointer, and their strings outlive the call.
    unsafe { libc::execvpe(argv[0], argv.as_ptr(), envp.as_ptr()) };
    io::Error::last_os_error()
}
