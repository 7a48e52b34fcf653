//! Reports as CSV: one row for each socket, under the names that the JSON uses.

use anyhow::Result;
use csv::WriterBuilder;
use shunt_stats::{Reason, Record, Snapshot, Socket};

use super::cells::{address_or, reason_name};

const LABELS: [&str; 12] = [
    "time",
    "pid",
    "program",
    "fd",
    "inode",
    "protocol",
    "local",
    "remote",
    "interface",
    "accelerated",
    "reason",
    "last_hand_back",
];

pub(super) fn heading() -> Result<String> {
    encode([LABELS.into_iter().chain(Socket::FIELDS.iter().map(|field| field.name))])
}

pub(super) fn rows(snapshots: &[Snapshot], time: f64) -> Result<String> {
    encode(snapshots.iter().flat_map(|it| it.sockets.iter().map(|socket| row(it, socket, time))))
}

fn row(snapshot: &Snapshot, socket: &Socket, time: f64) -> impl Iterator<Item = String> {
    let labels: [_; LABELS.len()] = [
        format!("{time:.3}"),
        snapshot.pid.to_string(),
        not_a_formula(snapshot.process.program.get()),
        socket.fd.get().to_string(),
        socket.inode.get().to_string(),
        socket.protocol_name().into(),
        address_or(&socket.local, ""),
        address_or(&socket.remote, ""),
        not_a_formula(socket.interface.get()),
        socket.accelerated().to_string(),
        reason_name(socket).unwrap_or_default().into(),
        socket.last_hand_back.get().map_or("", Reason::name).into(),
    ];
    let numbers = Socket::FIELDS.iter().map(|field| (field.of)(socket).get().to_string());
    labels.into_iter().chain(numbers)
}

fn encode(rows: impl IntoIterator<Item: IntoIterator<Item: AsRef<[u8]>>>) -> Result<String> {
    // Spreadsheets in some locales split at semicolons. The writer quotes any field that contains
    // the comment character, so naming the semicolon as that protects such fields.
    let mut writer = WriterBuilder::new().comment(Some(b';')).from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts an apostrophe before text that a spreadsheet would evaluate.
fn not_a_formula(text: String) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}
