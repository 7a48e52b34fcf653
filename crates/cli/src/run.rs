//! `shunt run`: checks the settings, sets the environment, and becomes the program.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use shunt_settings::Settings;
use shunt_sys::executable;

use crate::config::Review;
use crate::exit::Exit;
use crate::library;

/// Exit statuses, as a shell has them.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

/// The rest of a sentence that begins with the program's name.
pub(crate) const GO_PROBLEM: &str = "is a Go program, which makes its system calls without libc";

type Environment = BTreeMap<OsString, OsString>;

/// A flag, and the variable that it stands for.
struct Flag {
    name: &'static str,
    variable: &'static str,
    value: String,
}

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
        let mut environment: Environment = std::env::vars_os().collect();
        let flags = self.flags();
        environment.extend(flags.iter().map(|flag| (flag.variable.into(), (&flag.value).into())));
        let settings = checked_settings(&environment, &flags)?;
        // The program may change its directory before the library reads the file.
        if let Some(file) = settings.rules_file.filter(|file| file.is_relative()) {
            environment.insert("SHUNT_RULES".into(), std::path::absolute(file)?.into());
        }

        let program = &self.command[0];
        check_preloadable(program, settings.strict)?;
        preload(&library::find()?, &mut environment)?;
        allow_address_sanitizer(&mut environment);
        // Marks the launched process. Only it reports why there is no device, so its descendants do
        // not repeat the message.
        environment.insert("SHUNT_INTERNAL_LAUNCHED".into(), std::process::id().to_string().into());

        let error = exec(&self.command, &environment);
        let status = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
        bail!(Exit(status, format!("cannot run {}: {error}", program.display())))
    }

    /// The flags that were given a value.
    fn flags(&self) -> Vec<Flag> {
        let all = [
            ("--interface", "SHUNT_INTERFACES", Some(self.interface.join(","))),
            ("--device", "SHUNT_DEVICE", self.device.clone()),
            ("--profile", "SHUNT_PROFILE", self.profile.clone()),
            ("--adopt", "SHUNT_ADOPT", self.adopt.clone()),
            ("--rules", "SHUNT_RULES", self.rules.clone()),
            ("--strict", "SHUNT_STRICT", self.strict.then(|| "1".into())),
        ];
        let given = all
            .into_iter()
            .filter_map(|(name, variable, value)| Some(Flag { name, variable, value: value? }));
        given.filter(|flag| !flag.value.is_empty()).collect()
    }
}

/// Fails with every mistake, each under the name that the user typed.
fn checked_settings(environment: &Environment, flags: &[Flag]) -> Result<Settings> {
    let mut parsed = Settings::parse(environment);
    for warning in &mut parsed.warnings {
        if let Some(flag) = flags.iter().find(|flag| flag.variable == warning.variable) {
            warning.variable = flag.name.into();
        }
    }
    Review::of(&parsed).conclude()?;
    Ok(parsed.settings)
}

/// Warns about a program that cannot be preloaded, or that makes no call that Shunt could see. The
/// library reports every other obstacle itself.
fn check_preloadable(program: &OsStr, strict: bool) -> Result<()> {
    let Some(path) = executable::resolve(program) else { return Ok(()) };
    let problem = match executable::obstacle(&path) {
        _ if executable::is_go(&path) => GO_PROBLEM.into(),
        Some(obstacle) => format!("{}; {}", obstacle.problem(), obstacle.fix()),
        None => return Ok(()),
    };
    let message = format!("{} {problem}", program.display());
    ensure!(!strict, message);
    eprintln!("shunt: running on the kernel: {message}");
    Ok(())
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

/// AddressSanitizer's shared runtime refuses to start after a preloaded library. libshunt.so turns
/// that check off through ASan's default options, but a program's own defaults would replace those.
fn allow_address_sanitizer(environment: &mut Environment) {
    const OPTION: &str = "verify_asan_link_order=0";
    let options = environment.entry("ASAN_OPTIONS".into()).or_default();
    // A later option overrides an earlier one, so the user's choice stands.
    if options.is_empty() {
        options.push(OPTION);
    } else if !options.as_bytes().starts_with(OPTION.as_bytes()) {
        *options = [OPTION.as_ref(), options.as_os_str()].join(OsStr::new(":"));
    }
}

/// Execs the program. Unlike `CommandExt::exec`, this leaves signal dispositions and the signal
/// mask alone.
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
