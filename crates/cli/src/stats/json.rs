//! Reports as JSON. docs/monitoring.md describes them; names are added but never changed.

use std::io::{self, Write};

use serde_json::{Value, json};
use shunt_stats::{Field, Group, Multiplexer, Process, Reason, Record, Ring, Socket};

use super::cells::Traffic;
use super::entry::{DIRECTIONS, Entry, Why};
use super::listing::Listing;

/// Writes one socket at a time, because a whole report as a `Value` would take gigabytes.
pub(super) fn write(out: &mut impl Write, listings: &[Listing], time: f64) -> io::Result<()> {
    let report = json!({ "version": 1, "time": time });
    write_with_list(out, &report, "processes", listings, |out, listing| {
        write_with_list(out, &process(listing), "sockets", &listing.sockets, |out, entry| {
            Ok(serde_json::to_writer(out, &socket(entry))?)
        })
    })?;
    writeln!(out)
}

/// Writes `object`, which has members, with one more: the list `name`.
fn write_with_list<W: Write, T>(
    out: &mut W,
    object: &Value,
    name: &str,
    items: &[T],
    write_item: impl Fn(&mut W, &T) -> io::Result<()>,
) -> io::Result<()> {
    let mut members = object.to_string();
    members.pop();
    write!(out, "{members},\"{name}\":[")?;
    for (index, item) in items.iter().enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        write_item(out, item)?;
    }
    out.write_all(b"]}")
}

fn process(listing: &Listing) -> Value {
    let process = json!({
        "pid": listing.pid,
        "server": listing.server,
        "count": listing.count,
        "program": listing.process.program.get(),
        "status": unless_empty(listing.process.status.get()),
        "waits": with_numbers(json!({}), &listing.process, Process::totals()),
        "longest_pause_us": listing.process.longest_pause_us.get(),
        "totals": with_numbers(json!({}), &listing.totals, Socket::totals()),
        "rings": listing.rings.iter().map(ring).collect::<Vec<_>>(),
        "groups": listing.groups.iter().map(group).collect::<Vec<_>>(),
        "multiplexers": listing.multiplexers.iter().map(multiplexer).collect::<Vec<_>>(),
    });
    with_shares(process, listing.traffic(), listing.unseen_bytes())
}

fn socket(entry: &Entry) -> Value {
    let (why, (fd, inode)) = (entry.why(), entry.identity().unzip());
    let mut labels = json!({
        "fd": fd,
        "inode": inode,
        "count": entry.count,
        "protocol": entry.protocol_name(),
        "local": entry.ends[0].text(),
        "remote": entry.ends[1].text(),
        "interface": unless_empty(entry.interface.get()),
        "counted": entry.is_counted,
        "adopted": entry.is_adopted(),
        "accelerated": entry.is_accelerated(),
        "reason": why.as_ref().map(Why::name),
        "explanation": why.as_ref().and_then(Why::sentence),
        "advice": why.as_ref().and_then(Why::advice),
        "host_rule": entry.host_rule,
        "last_hand_back": entry.last_hand_back.get().map(Reason::name),
    });
    for ((way, why), earlier) in DIRECTIONS.into_iter().zip(entry.whys()).zip(entry.earlier_whys())
    {
        labels[format!("{way}_reason")] = why.as_ref().map(Why::name).into();
        labels[format!("{way}_earlier_reason")] = earlier.as_ref().map(Why::name).into();
        labels[format!("{way}_cause")] = why.or(earlier).and_then(|why| why.cause).into();
    }
    let labels = with_shares(labels, entry.traffic(), entry.unseen_bytes);
    with_numbers(labels, &entry.record, Socket::FIELDS)
}

fn with_shares(mut object: Value, traffic: Traffic, unseen_bytes: [u64; 2]) -> Value {
    object["share"] = traffic.both().ratio().into();
    for ((way, bytes), unseen) in DIRECTIONS.into_iter().zip(traffic.0).zip(unseen_bytes) {
        object[format!("{way}_share")] = bytes.ratio().into();
        object[format!("unseen_{way}_bytes")] = unseen.into();
    }
    object
}

fn ring(ring: &Ring) -> Value {
    let labels = json!({
        "interface": ring.interface.get(),
        "device": ring.device.get(),
        "fallback": unless_empty(ring.fallback.get()),
    });
    with_numbers(labels, ring, Ring::FIELDS)
}

fn group(group: &Group) -> Value {
    json!({
        "group": group.address.get().map(|address| address.ip().to_string()),
        "port": group.address.get().map(|address| address.port()),
        "interface": unless_empty(group.interface.get()),
        "fd": group.fd.get(),
    })
}

fn multiplexer(multiplexer: &Multiplexer) -> Value {
    let (call, fd) = multiplexer.name();
    with_numbers(json!({ "call": call, "fd": fd }), multiplexer, Multiplexer::FIELDS)
}

fn with_numbers<R: Record>(
    mut object: Value,
    record: &R,
    fields: impl IntoIterator<Item = &'static Field<R>>,
) -> Value {
    for field in fields {
        object[field.name] = (field.of)(record).get().into();
    }
    object
}

fn unless_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}
