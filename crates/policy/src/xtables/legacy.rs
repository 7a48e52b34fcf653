//! Polls the tables of legacy iptables, which announces nothing.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use rustix::fs::{self, Access};
use rustix::net::AddressFamily;
use shunt_netlink::socket::blank_udp;
use shunt_sys::{Errno, HiddenFd, Result, option};

use super::table;
use crate::fields::Fields;
use crate::kept_file::KeptFile;
use crate::rules::{Family, Table};

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const TABLES: [&str; 5] = ["filter", "mangle", "nat", "raw", "security"];
const NAME_LEN: usize = 32;
/// The length of `struct ipt_getinfo`.
const INFO_LEN: usize = 84;
/// Where the entries start in `struct ipt_get_entries`.
const ENTRIES_OFFSET: usize = 40;

/// What one poll may copy of a table whose size and layout are unchanged: about 1,000 rules. A
/// larger table is compared less often, in proportion.
const BYTES_PER_POLL: usize = 256 << 10;
/// How often a reading starts again because the table was replaced meanwhile.
const ATTEMPTS: usize = 4;

/// The tables of one family.
pub(crate) struct Legacy {
    family: Family,
    /// Asking for a table creates it, so if possible only those in this list are asked for.
    list: Option<KeptFile>,
    socket: Option<HiddenFd>,
    tables: BTreeMap<String, Reading>,
}

struct Reading {
    table: Arc<Table>,
    info: [u8; INFO_LEN],
    digest: u64,
    polls_skipped: usize,
}

impl Legacy {
    pub(crate) fn new(family: Family) -> Self {
        Self { family, list: None, socket: None, tables: BTreeMap::new() }
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|reading| &reading.table)
    }

    /// The file that names the tables. Only root and its group can read it.
    fn list_path(&self) -> &'static CStr {
        match self.family {
            Family::Ipv4 => c"/proc/thread-self/net/ip_tables_names",
            _ => c"/proc/thread-self/net/ip6_tables_names",
        }
    }

    /// Returns whether the rules have changed.
    pub(crate) fn poll(&mut self) -> Result<bool> {
        let (names, count) = (self.names()?, self.tables.len());
        self.tables.retain(|name, _| names.lines().any(|listed| listed == name));
        let mut has_changed = self.tables.len() != count;
        for name in names.lines() {
            let mut attempts = (0..ATTEMPTS).map(|_| self.read(name));
            has_changed |=
                attempts.find(|read| *read != Err(Errno::AGAIN)).ok_or(Errno::AGAIN)??;
        }
        Ok(has_changed)
    }

    fn names(&mut self) -> Result<String> {
        if let Some(list) = &self.list {
            match list.read() {
                // The module has been unloaded.
                Err(Errno::IO) => self.list = None,
                names => return names,
            }
        }
        let path = self.list_path();
        match fs::accessat(fs::CWD, path, Access::READ_OK, fs::AtFlags::EACCESS) {
            // The module is not loaded, unless all of /proc is missing.
            Err(Errno::NOENT) => {
                fs::access(c"/proc/thread-self/net", Access::EXISTS).map(|()| String::new())
            }
            Err(Errno::ACCESS) => self.probe(),
            _ => self.list.insert(KeptFile::open(path)?).read(),
        }
    }

    /// The tables whose modules are loaded, for a user who may not read the list. Asking creates
    /// those that this namespace lacks, empty, but nothing else shows such a user their rules.
    fn probe(&mut self) -> Result<String> {
        let mut names = String::new();
        for name in TABLES {
            // Unlike `SO_GET_INFO`, this loads no module. It fails for want of room if all is well.
            match self.get(SO_GET_ENTRIES, name, &mut [0; ENTRIES_OFFSET]) {
                Err(Errno::NOENT) => {}
                Ok(()) | Err(Errno::AGAIN) => names.extend([name, "\n"]),
                Err(error) => return Err(error),
            }
        }
        Ok(names)
    }

    fn read(&mut self, name: &str) -> Result<bool> {
        let mut info = [0; INFO_LEN];
        self.get(SO_GET_INFO, name, &mut info)?;
        let number = |offset| Fields(&info).u32(offset).unwrap_or(0);
        let size = number(80);
        if let Some(reading) = self.tables.get_mut(name).filter(|reading| reading.info == info)
            && reading.polls_skipped < size as usize / BYTES_PER_POLL
        {
            reading.polls_skipped += 1;
            return Ok(false);
        }

        let mut buffer = vec![0; ENTRIES_OFFSET + size as usize];
        buffer[NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
        self.get(SO_GET_ENTRIES, name, &mut buffer)?;
        let entries = &mut buffer[ENTRIES_OFFSET..];
        table::clear_counters(self.family, entries).ok_or(Errno::BADMSG)?;
        let mut hasher = DefaultHasher::new();
        hasher.write(entries);
        let digest = hasher.finish();

        let before = self.tables.get(name);
        let table = match before.filter(|before| (before.digest, before.info) == (digest, info)) {
            Some(before) => before.table.clone(),
            None => {
                let starts = [0, 1, 2, 3, 4].map(|hook| {
                    (number(NAME_LEN) & 1 << hook != 0).then(|| number(36 + 4 * hook) as usize)
                });
                table::parse(self.family, name, starts, entries).ok_or(Errno::BADMSG)?.into()
            }
        };
        // Some matches keep their state among the entries, so the digest alone proves no change.
        let is_same =
            |before: &Reading| Arc::ptr_eq(&before.table, &table) || before.table == table;
        let has_changed = !before.is_some_and(is_same);
        self.tables.insert(name.into(), Reading { table, info, digest, polls_skipped: 0 });
        Ok(has_changed)
    }

    /// Reads an option whose structure starts with the table's name.
    fn get(&mut self, option: i32, name: &str, buffer: &mut [u8]) -> Result<()> {
        let (domain, level) = match self.family {
            Family::Ipv4 => (AddressFamily::INET, libc::SOL_IP),
            _ => (AddressFamily::INET6, libc::SOL_IPV6),
        };
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(blank_udp(domain)?),
        };
        let room = buffer[..NAME_LEN].get_mut(..name.len()).ok_or(Errno::NAMETOOLONG)?;
        room.copy_from_slice(name.as_bytes());
        option::get_bytes(socket, level, option, buffer).map(drop)
    }
}
