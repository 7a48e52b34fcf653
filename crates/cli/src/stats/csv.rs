//! Reports as CSV: one row for each socket, under the names that the JSON uses.

use std::io::{self, Write};

use csv::WriterBuilder;
use shunt_stats::{Reason, Record, Socket};

use super::entry::Entry;
use super::listing::Listing;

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

/// These come after the counters, so that the older columns keep their places.
const LATER_COLUMNS: [&str; 13] = [
    "server",
    "count",
    "counted",
    "adopted",
    "share",
    "tx_share",
    "rx_share",
    "tx_reason",
    "tx_cause",
    "rx_reason",
    "rx_cause",
    "unseen_tx_bytes",
    "unseen_rx_bytes",
];

pub(super) fn write_heading(out: impl Write) -> io::Result<()> {
    let counters = Socket::FIELDS.iter().map(|field| field.name);
    encode(out, [LABELS.into_iter().chain(counters).chain(LATER_COLUMNS)])
}

pub(super) fn write_rows(out: impl Write, listings: &[Listing], time: f64) -> io::Result<()> {
    encode(out, listings.iter().flat_map(|it| it.sockets.iter().map(|entry| row(it, entry, time))))
}

fn row(listing: &Listing, entry: &Entry, time: f64) -> impl Iterator<Item = String> {
    let (fd, inode) = entry.identity().unzip();
    let labels: [_; LABELS.len()] = [
        format!("{time:.3}"),
        if entry.count == 1 { entry.pid } else { listing.pid }.to_string(),
        not_a_formula(listing.process.program.get()),
        or_blank(fd),
        or_blank(inode),
        entry.protocol_name().into(),
        entry.ends[0].text_or(""),
        entry.ends[1].text_or(""),
        not_a_formula(entry.interface.get()),
        entry.is_accelerated().to_string(),
        or_blank(entry.why().map(|why| why.name())),
        or_blank(entry.last_hand_back.get().map(Reason::name)),
    ];
    let numbers = Socket::FIELDS.iter().map(|field| (field.of)(entry).get().to_string());
    let [(tx_reason, tx_cause), (rx_reason, rx_cause)] = entry
        .whys()
        .map(|why| why.map(|why| (why.name(), or_blank(why.cause))).unwrap_or_default());
    let [tx, rx] = entry.traffic().0;
    let later: [_; LATER_COLUMNS.len()] = [
        listing.server.to_string(),
        entry.count.to_string(),
        entry.is_counted.to_string(),
        entry.is_adopted().to_string(),
        or_blank(entry.bytes().ratio()),
        or_blank(tx.ratio()),
        or_blank(rx.ratio()),
        tx_reason.into(),
        not_a_formula(tx_cause),
        rx_reason.into(),
        not_a_formula(rx_cause),
        entry.unseen_bytes[0].to_string(),
        entry.unseen_bytes[1].to_string(),
    ];
    labels.into_iter().chain(numbers).chain(later)
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

fn encode(
    out: impl Write,
    rows: impl IntoIterator<Item: IntoIterator<Item: AsRef<[u8]>>>,
) -> io::Result<()> {
    // Spreadsheets in some locales split at semicolons. The writer quotes any field that contains
    // the comment character, so naming the semicolon as that protects such fields.
    let mut writer = WriterBuilder::new().comment(Some(b';')).from_writer(out);
    for row in rows {
        // The caller tells a closed pipe from other failures by the error's kind.
        writer.write_record(row).map_err(|error| match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
            _ => error.into(),
        })?;
    }
    writer.flush()
}

/// Puts an apostrophe before text that a spreadsheet would evaluate.
fn not_a_formula(text: String) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}
