//! The rules file: which sockets are accelerated. libvma.conf's grammar, plus IPv6.

mod grammar;
mod pattern;

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use shunt_sys::Errno;

use crate::table::Settings;
use crate::values::with_pid;
use grammar::Statement;
use pattern::{Endpoint, covers, glob};

const SIZE_LIMIT: usize = 1 << 20;
const DEFAULT_FILES: [&str; 3] = ["/etc/shunt.conf", "/etc/libvma.conf", "/etc/libxlio.conf"];
/// What libvma and XLIO call a process that has no application id.
const DEFAULT_IDS: [&str; 2] = ["VMA_DEFAULT_APPLICATION_ID", "XLIO_DEFAULT_APPLICATION_ID"];

/// What a socket is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Serve an accepted connection. Matched on the local address.
    TcpServer,
    /// Connect. Matched on the remote address, then the local one.
    TcpClient,
    /// Receive datagrams. Matched on the local address, or the multicast group in its place.
    UdpReceiver,
    /// Send datagrams. Matched on the remote address.
    UdpSender,
    /// Connect a UDP socket. Matched like `TcpClient`; it can only give the socket to the kernel.
    UdpConnect,
}

/// What a rule says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Adopt the socket as soon as possible.
    Accelerate,
    /// Leave it to the kernel.
    Kernel,
}

/// A mistake in a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {problem}")]
pub struct SyntaxError {
    /// The line, from 1.
    pub line: usize,
    /// The character in that line, from 1.
    pub column: usize,
    /// What is wrong.
    pub problem: String,
}

/// Why a rules file was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RulesError {
    /// It could not be read.
    #[error("cannot read the rules file {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, Errno),
    /// It is too large to be one.
    #[error("the rules file {} is over 1 MiB", .0.display())]
    TooLarge(PathBuf),
    /// It has a mistake.
    #[error("{}: {}", .0.display(), .1)]
    Syntax(PathBuf, SyntaxError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    /// `None` for libvma's obsolete `sdp` and `sa` transports, which never match.
    verdict: Option<Verdict>,
    role: Role,
    first: Endpoint,
    second: Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Group {
    program: String,
    id: String,
    /// The line that first names it. `None` for the group of rules that come before any name.
    line: Option<usize>,
    rules: Vec<Rule>,
}

impl Group {
    /// Why no process gets this group, which follows `earlier` ones, and what to do about it.
    fn why_unreachable(&self, earlier: &[Self]) -> Option<String> {
        const QUOTES: [char; 4] = ['"', '\'', '\u{201c}', '\u{2018}'];
        if self.program.starts_with(QUOTES) || self.id.starts_with(QUOTES) {
            return Some("quotes count as part of a name; remove them".into());
        }
        if self.program.contains('/') {
            return Some("a program is matched by its name alone; remove the directory".into());
        }
        // libvma too stops at the first group that fits, even if none of its rules does.
        let wider = earlier.iter().find(|group| group.covers(self))?;
        let cause = match wider.line {
            Some(line) => format!("`{wider}` on line {line} comes first"),
            None => format!("the rules before the first group count as `{wider}`"),
        };
        Some(format!("{cause}, and only the first group that fits counts; put this group first"))
    }

    /// Whether it fits every process that `other` fits.
    fn covers(&self, other: &Self) -> bool {
        (self.id == "*" || self.id == other.id) && covers(&self.program, &other.program)
    }
}

/// The rules for one process. Only the first group that fits the process counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    program: String,
    id: Option<String>,
    file: Option<PathBuf>,
    groups: Vec<Group>,
    last_named: Option<usize>,
    fitting: Option<usize>,
}

impl Rules {
    /// An empty set of rules for the executable whose base name is `program`.
    pub fn new(program: &str, application_id: Option<&str>) -> Self {
        let id = application_id.map(str::to_lowercase);
        Self { program: program.to_lowercase(), id, ..Self::default() }
    }

    /// Reads the file that the settings name, or else the first of the default ones that exists.
    pub fn load(settings: &Settings, program: &str) -> Result<Self, RulesError> {
        let pid = rustix::process::getpid().as_raw_pid().unsigned_abs();
        let id = settings.application_id.as_ref().map(|id| with_pid(id, pid));
        let rules = Self::new(program, id.as_deref());
        match Self::path(settings) {
            Some(path) => rules.with_file(path, &Self::file_text(path)?),
            None => Ok(rules),
        }
    }

    /// The file that [`load`](Self::load) would read.
    pub fn path(settings: &Settings) -> Option<&Path> {
        let default =
            || DEFAULT_FILES.iter().map(Path::new).find(|it| rustix::fs::stat(*it).is_ok());
        settings.rules_file.as_deref().or_else(default)
    }

    /// Adds `text`, the [`file_text`](Self::file_text) of the file at `path`.
    pub fn with_file(mut self, path: &Path, text: &str) -> Result<Self, RulesError> {
        self.extend(text).map_err(|error| RulesError::Syntax(path.into(), error))?;
        self.file = Some(path.into());
        Ok(self)
    }

    /// Reads at most 1 MiB of UTF-8 or UTF-16, without its byte order mark and with `\n` line ends.
    pub fn file_text(path: &Path) -> Result<String, RulesError> {
        match shunt_sys::file::read(path, SIZE_LIMIT) {
            Ok(bytes) => Ok(grammar::decode(&bytes)),
            Err(Errno::FBIG) => Err(RulesError::TooLarge(path.into())),
            Err(errno) => Err(RulesError::Unreadable(path.into(), errno)),
        }
    }

    /// Adds groups and rules after those that it has. Adds nothing if the text has a mistake.
    pub fn extend(&mut self, text: &str) -> Result<(), SyntaxError> {
        self.read(text, Vec::push)
    }

    /// Adds rules ahead of the others in the group named last, as libvma's `add_conf_rule` does.
    /// Adds nothing if the text has a mistake.
    pub fn add(&mut self, text: &str) -> Result<(), SyntaxError> {
        self.read(text, |rules, rule| rules.insert(0, rule))
    }

    /// The verdict of the first rule that fits, if any does. An address that is not known yet is
    /// passed as the unspecified one, with port 0.
    pub fn decide(&self, role: Role, local: SocketAddr, remote: SocketAddr) -> Option<Verdict> {
        let (first, second) = match role {
            Role::TcpServer | Role::UdpReceiver => (local, None),
            Role::UdpSender => (remote, None),
            Role::TcpClient | Role::UdpConnect => (remote, Some(local)),
        };
        self.in_force()
            .iter()
            .filter(|rule| rule.role == role && rule.first.matches(first))
            .filter(|rule| second.is_none_or(|second| rule.second.matches(second)))
            .find_map(|rule| rule.verdict)
            .filter(|verdict| role != Role::UdpConnect || *verdict == Verdict::Kernel)
    }

    /// Whether no rule applies to this process, so that [`decide`](Self::decide) need not be asked.
    pub fn is_empty(&self) -> bool {
        self.in_force().is_empty()
    }

    /// The file that [`load`](Self::load) read.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The application id, if one is set and no group fits the process.
    pub fn unmatched_id(&self) -> Option<&str> {
        self.id.as_deref().filter(|_| self.fitting.is_none())
    }

    /// A warning for each group whose rules can never apply.
    pub fn unreachable_groups(&self) -> Vec<String> {
        let file = self.file().map_or(String::new(), |path| format!("{}: ", path.display()));
        let warning = |(index, group): (usize, &Group)| {
            let line = group.line.filter(|_| !group.rules.is_empty())?;
            let cause = group.why_unreachable(&self.groups[..index])?;
            Some(format!("{file}line {line}: `{group}` never applies, because {cause}"))
        };
        self.groups.iter().enumerate().filter_map(warning).collect()
    }

    fn in_force(&self) -> &[Rule] {
        self.fitting.map_or(&[], |index| &self.groups[index].rules)
    }

    fn read(&mut self, text: &str, place: fn(&mut Vec<Rule>, Rule)) -> Result<(), SyntaxError> {
        for statement in grammar::parse(text)? {
            match statement {
                Statement::Group { program, id, line } => {
                    self.open_group(program, id, Some(line));
                }
                Statement::Rule(rule) => {
                    let last = self.last_named;
                    let group =
                        last.unwrap_or_else(|| self.open_group("*".into(), "*".into(), None));
                    place(&mut self.groups[group].rules, rule);
                }
            }
        }
        self.fitting = self.groups.iter().position(|group| self.fits(group));
        Ok(())
    }

    fn open_group(&mut self, program: String, id: String, line: Option<usize>) -> usize {
        let known = self.groups.iter().position(|it| it.program == program && it.id == id);
        let index = known.unwrap_or_else(|| {
            self.groups.push(Group { program, id, line, rules: Vec::new() });
            self.groups.len() - 1
        });
        *self.last_named.insert(index)
    }

    fn fits(&self, group: &Group) -> bool {
        let id_fits = match self.id.as_deref() {
            Some(id) => id == "*" || id == group.id,
            None => DEFAULT_IDS.iter().any(|id| id.eq_ignore_ascii_case(&group.id)),
        };
        (id_fits || group.id == "*") && glob(&group.program, &self.program)
    }
}

/// Prints every group and rule in canonical form.
impl fmt::Display for Rules {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in &self.groups {
            writeln!(formatter, "{group}")?;
            group.rules.iter().try_for_each(|rule| writeln!(formatter, "{rule}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "application-id {} {}", self.program, self.id)
    }
}
