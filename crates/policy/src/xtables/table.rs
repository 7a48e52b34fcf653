//! The binary form of a legacy table (`linux/netfilter_ipv4/ip_tables.h`, and IPv6's).
//!
//! A table is one run of entries. A built-in chain starts at its hook's offset and ends with its
//! policy. Any other starts with an `ERROR` entry that names it, and ends with a `RETURN`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Extension;
use super::matches::option;
use crate::Direction::{In, Out};
use crate::fields::Fields;
use crate::rules::End::{Destination, Source};
use crate::rules::{
    Base, Chain, Family, Field, Hook, Name, Needs, Role, Rule, Step, Table, Test, Verdict,
};

const HOOK_NAMES: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// The length of `struct xt_entry_match` and of `struct xt_entry_target`.
const EXTENSION_HEADER: usize = 32;
const COUNTERS_LEN: usize = 16;

/// Where `struct ipt_entry` and `struct ip6t_entry` have their fields.
struct Layout {
    flags: usize,
    target_offset: usize,
    len: usize,
    goto_flag: u8,
}

fn layout(family: Family) -> Layout {
    match family {
        Family::Ipv4 => Layout { flags: 82, target_offset: 88, len: 112, goto_flag: 0x2 },
        _ => Layout { flags: 131, target_offset: 140, len: 168, goto_flag: 0x4 },
    }
}

/// The offset and length of each entry.
fn spans(family: Family, entries: &[u8]) -> Option<Vec<(usize, usize)>> {
    let (layout, mut spans, mut offset) = (layout(family), Vec::new(), 0);
    while offset < entries.len() {
        let len = usize::from(Fields(entries).u16(offset + layout.target_offset + 2)?);
        entries.get(offset..offset + len).filter(|_| len >= layout.len)?;
        spans.push((offset, len));
        offset += len;
    }
    Some(spans)
}

/// Zeroes the counters, so that traffic does not make a table look changed.
pub(super) fn clear_counters(family: Family, entries: &mut [u8]) -> Option<()> {
    let end = layout(family).len;
    for (offset, _) in spans(family, entries)? {
        entries.get_mut(offset + end - COUNTERS_LEN..offset + end)?.fill(0);
    }
    Some(())
}

/// `starts` has the offset of each hook's chain, if the table has one.
pub(super) fn parse(
    family: Family,
    name: &str,
    starts: [Option<usize>; 5],
    entries: &[u8],
) -> Option<Table> {
    // Each chain by the offset of its first rule: its name, its hook's number and its entries.
    let mut chains = BTreeMap::<usize, (Name, Option<usize>, Vec<Entry<'_>>)>::new();
    for (offset, len) in spans(family, entries)? {
        let entry = Entry { family, fields: Fields(entries.get(offset..offset + len)?) };
        if let Some(hook) = starts.iter().position(|&start| start == Some(offset)) {
            chains.insert(offset, (HOOK_NAMES[hook].as_bytes().into(), Some(hook), Vec::new()));
        }
        let target = entry.target()?;
        if target.name == b"ERROR" {
            chains.insert(offset + len, (target.info.text(0, 30)?.into(), None, Vec::new()));
        } else {
            chains.last_entry()?.get_mut().2.push(entry);
        }
    }

    let tool = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
    let mut table = Table::new(family, format!("{tool}-legacy {name}"), "rule");
    let chain_at = |offset| chains.get(&offset).map(|(name, ..)| name.clone());
    for (&start, (chain, hook, entries)) in &chains {
        // The `ERROR` entry that ends the table starts no chain.
        let Some((last, entries)) = entries.split_last() else { continue };
        let (mut needs, mut end, mut rules) = (Needs::default(), start, Vec::new());
        for (entry, number) in entries.iter().zip(1..) {
            end += entry.fields.0.len();
            rules.push(Rule { number, steps: entry.steps(end, chain_at, &mut needs)?.into() });
        }
        let drops = last.target()?.info.u32(0)? as i32 == -1;
        let hook = hook.and_then(|number| Hook::new(family, number as u32));
        let base = hook.map(|hook| base(name, hook, drops));
        let chain = Chain { name: chain.clone(), base, rules: rules.into(), needs };
        table.chains.insert(chain.name.clone(), Arc::new(chain));
    }
    Some(table)
}

fn base(table: &str, hook: Hook, drops: bool) -> Base {
    let (priority, role) = match (table, hook) {
        ("raw", _) => (-300, Role::Filter),
        ("mangle", Hook::Output) => (-150, Role::Route),
        ("mangle", _) => (-150, Role::Filter),
        ("nat", _) => (0, Role::Nat),
        ("security", _) => (50, Role::Filter),
        _ => (0, Role::Filter),
    };
    Base::new(hook, priority, role, drops)
}

struct Entry<'a> {
    family: Family,
    fields: Fields<'a>,
}

impl<'a> Entry<'a> {
    fn target_offset(&self) -> Option<usize> {
        self.fields.u16(layout(self.family).target_offset).map(usize::from)
    }

    fn target(&self) -> Option<Extension<'a>> {
        self.extension(self.target_offset()?)
    }

    fn extension(&self, offset: usize) -> Option<Extension<'a>> {
        let len = usize::from(self.fields.u16(offset)?).checked_sub(EXTENSION_HEADER)?;
        let (name, revision) = (self.fields.text(offset + 2, 29)?, self.fields.u8(offset + 31)?);
        let info = self.fields.bytes(offset + EXTENSION_HEADER, len)?;
        Some(Extension::new(self.family, name, revision, info))
    }

    /// `next` is the offset of the entry after this one.
    fn steps(
        &self,
        next: usize,
        chain_at: impl Fn(usize) -> Option<Name>,
        needs: &mut Needs,
    ) -> Option<Vec<Step>> {
        let layout = layout(self.family);
        let (mut tests, mut offset) = (self.header_tests()?, layout.len);
        while offset < self.target_offset()? {
            let extension = self.extension(offset)?;
            needs.add(extension.needs());
            tests.push(extension.as_match());
            offset += EXTENSION_HEADER + extension.info.0.len();
        }
        let target = self.target()?;
        needs.add(target.needs());
        let last = if target.name.is_empty() {
            let is_goto = self.fields.u8(layout.flags)? & layout.goto_flag != 0;
            Some(Step::Verdict(match target.info.u32(0)? as i32 {
                -1 => Verdict::Drop("DROP"),
                -2 => Verdict::Accept,
                -5 => Verdict::Return,
                ..0 => Verdict::Queue,
                offset if offset as usize == next => Verdict::Continue,
                offset if is_goto => Verdict::Goto(chain_at(offset as usize)?),
                offset => Verdict::Jump(chain_at(offset as usize)?),
            }))
        } else {
            target.as_target()
        };
        tests.retain(|test| *test != Test::Always(true));
        Some(tests.into_iter().map(Step::Match).chain(last).collect())
    }

    /// What `struct ipt_ip` or `struct ip6t_ip6` asks for.
    fn header_tests(&self) -> Option<Vec<Test>> {
        let (fields, len) = (self.fields, self.family.address_len());
        let flags = layout(self.family).flags;
        let (flags, inverted) = (fields.u8(flags)?, fields.u8(flags + 1)?);
        // The masks of a pair of fields come right after the pair.
        let masked = |field, offset, len, inversion: u8| {
            let (value, mask) = (fields.bytes(offset, len)?, fields.bytes(offset + 2 * len, len)?);
            Some(Test::masked(field, mask, value).inverted_if(inverted & inversion != 0))
        };
        let protocol = fields.u16(4 * len + 64)? as u8;
        let wants_fragments = self.family == Family::Ipv4 && flags & 0x1 != 0;
        Some(vec![
            masked(Field::Address(Source), 0, len, 0x08)?,
            masked(Field::Address(Destination), len, len, 0x10)?,
            masked(Field::InterfaceName(In), 4 * len, 16, 0x01)?,
            masked(Field::InterfaceName(Out), 4 * len + 16, 16, 0x02)?,
            option(protocol, inverted & 0x40, Test::equals(Field::Protocol, &[protocol])),
            option(wants_fragments.into(), inverted & 0x20, Test::Always(false)),
        ])
    }
}
