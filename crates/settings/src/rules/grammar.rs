//! The text of a rules file.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use super::pattern::Endpoint;
use super::{Role, Rule, SyntaxError, Verdict};
use crate::syntax::assignment;

const ROLES: [(&str, Role); 5] = [
    ("tcp_server", Role::TcpServer),
    ("tcp_client", Role::TcpClient),
    ("udp_receiver", Role::UdpReceiver),
    ("udp_sender", Role::UdpSender),
    ("udp_connect", Role::UdpConnect),
];

const JSON: &str = "this looks like XLIO's JSON configuration, which Shunt does not read; set the \
    XLIO_* variable that XLIO's README gives for each key, and write acceleration_control.rules as \
    a rules file";
const VARIABLE: &str = "this sets a variable, but a rules file holds only rules, as in libvma; move \
    the line to the program's environment";

pub(super) enum Statement {
    Group { program: String, id: String, line: usize },
    Rule(Rule),
}

pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Files joined with `cat` can have a byte order mark in the middle too.
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

pub(super) fn parse(text: &str) -> Result<Vec<Statement>, SyntaxError> {
    let mut statements = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let text = line.split('#').next().unwrap_or_default().to_lowercase();
        let mut line = Line { number: index + 1, text: &text, rest: &text, token: &text };
        statements.extend(line.statement()?);
    }
    Ok(statements)
}

/// A cursor in one line.
struct Line<'a> {
    number: usize,
    text: &'a str,
    rest: &'a str,
    /// The line from the last token on, where an error points.
    token: &'a str,
}

impl<'a> Line<'a> {
    fn statement(&mut self) -> Result<Option<Statement>, SyntaxError> {
        let statement = match self.word() {
            // libvma documents its `log` statement as incomplete, and ignores it.
            "" | "log" => return Ok(None),
            "use" => Statement::Rule(self.rule()?),
            "application-id" => Statement::Group {
                program: self.name("a program's name or *")?,
                id: self.name("an application id or *")?,
                line: self.number,
            },
            word if word.starts_with('{') => return Err(self.mistake(JSON.into())),
            _ if assignment(self.text.trim()).is_some() => {
                return Err(self.mistake(VARIABLE.into()));
            }
            _ => return Err(self.expected("use, application-id or log")),
        };
        match self.word() {
            "" => Ok(Some(statement)),
            _ => Err(self.expected("the end of the line")),
        }
    }

    fn rule(&mut self) -> Result<Rule, SyntaxError> {
        let verdict = match self.word() {
            "shunt" | "vma" | "xlio" | "*" => Some(Verdict::Accelerate),
            "os" | "kernel" => Some(Verdict::Kernel),
            "sdp" | "sa" => None,
            _ => return Err(self.expected("shunt, vma, xlio or os")),
        };
        let word = self.word();
        let &(_, role) = ROLES.iter().find(|(name, _)| *name == word).ok_or_else(|| {
            self.expected("tcp_server, tcp_client, udp_receiver, udp_sender or udp_connect")
        })?;
        let first = self.endpoint()?;
        let second = if self.eat(':') { self.endpoint()? } else { Endpoint::ANY };
        Ok(Rule { verdict, role, first, second })
    }

    fn endpoint(&mut self) -> Result<Endpoint, SyntaxError> {
        let network = if self.eat('*') { None } else { Some(self.network()?) };
        self.require(':', "a colon and a port")?;
        Ok(Endpoint { network, ports: self.ports()? })
    }

    fn network(&mut self) -> Result<(IpAddr, u32), SyntaxError> {
        if !self.eat('[') {
            let ip = self.take(|c| c.is_alphanumeric() || c == '.').parse::<Ipv4Addr>();
            let ip = ip.map_err(|_| self.expected("*, an IPv4 address or an [IPv6] address"))?;
            return Ok((ip.into(), self.prefix(32)?.unwrap_or(32)));
        }
        let ip = self.take(|c| c.is_alphanumeric() || c == '.' || c == ':').parse::<Ipv6Addr>();
        let ip = ip.map_err(|_| self.expected("an IPv6 address"))?;
        let inside = self.prefix(128)?;
        self.require(']', "a closing bracket")?;
        let prefix = if inside.is_some() { inside } else { self.prefix(128)? }.unwrap_or(128);
        Ok(match (ip.to_ipv4_mapped(), prefix.checked_sub(96)) {
            (Some(ip), Some(prefix)) => (ip.into(), prefix),
            _ => (ip.into(), prefix),
        })
    }

    fn prefix(&mut self, bits: u32) -> Result<Option<u32>, SyntaxError> {
        if !self.eat('/') {
            return Ok(None);
        }
        match self.take(char::is_alphanumeric).parse() {
            Ok(prefix) if prefix <= bits => Ok(Some(prefix)),
            _ => Err(self.expected(&format!("a prefix length from 0 to {bits}"))),
        }
    }

    fn ports(&mut self) -> Result<RangeInclusive<u16>, SyntaxError> {
        if self.eat('*') {
            return Ok(Endpoint::ANY.ports);
        }
        let first = self.port(0)?;
        Ok(first..=if self.eat('-') { self.port(first)? } else { first })
    }

    fn port(&mut self, least: u16) -> Result<u16, SyntaxError> {
        let port = self.take(char::is_alphanumeric).parse().ok().filter(|port| *port >= least);
        port.ok_or_else(|| self.expected(&format!("a port from {least} to 65535")))
    }

    fn name(&mut self, what: &str) -> Result<String, SyntaxError> {
        match self.word() {
            name if name.is_empty() || name.contains(char::is_control) => Err(self.expected(what)),
            name => Ok(name.into()),
        }
    }

    fn word(&mut self) -> &'a str {
        self.take(|c| !c.is_whitespace())
    }

    fn take(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.token = self.rest.trim_start();
        let end = self.token.find(|c| !belongs(c)).unwrap_or(self.token.len());
        let (token, rest) = self.token.split_at(end);
        self.rest = rest;
        token
    }

    fn eat(&mut self, mark: char) -> bool {
        self.token = self.rest.trim_start();
        self.token.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, mark: char, what: &str) -> Result<(), SyntaxError> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(what)) }
    }

    fn expected(&self, what: &str) -> SyntaxError {
        let found: String =
            self.token.chars().take_while(|c| !c.is_whitespace()).take(40).collect();
        self.mistake(match &*found {
            "" => format!("expected {what}, but the line ends"),
            _ => format!("expected {what}, found {found:?}"),
        })
    }

    fn mistake(&self, problem: String) -> SyntaxError {
        let column = self.text[..self.text.len() - self.token.len()].chars().count() + 1;
        SyntaxError { line: self.number, column, problem }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = match self.verdict {
            Some(Verdict::Accelerate) => "shunt",
            Some(Verdict::Kernel) => "os",
            None => "sdp",
        };
        let role = ROLES.iter().find(|(_, role)| *role == self.role).map_or("", |(name, _)| name);
        write!(formatter, "use {transport} {role} {}", self.first)?;
        if self.second != Endpoint::ANY {
            write!(formatter, ":{}", self.second)?;
        }
        Ok(())
    }
}
