//! Reports as CSV: one row for each socket, under the names that the JSON uses.

use shunt_stats::{Reason, Record, Snapshot, Socket};

use super::cells::{address_or, reason_name};

const LABELS: &str =
    "time,pid,program,fd,inode,protocol,local,remote,interface,accelerated,reason,last_hand_back";

pub(super) fn heading() -> String {
    let numbers: Vec<_> = Socket::FIELDS.iter().map(|field| field.name).collect();
    format!("{LABELS},{}\n", numbers.join(","))
}

pub(super) fn rows(snapshots: &[Snapshot], time: f64) -> String {
    let row = |snapshot: &Snapshot, socket: &Socket| {
        let labels = [
            format!("{time:.3}"),
            snapshot.pid.to_string(),
            quoted(&snapshot.process.program.get()),
            socket.fd.get().to_string(),
            socket.inode.get().to_string(),
            socket.protocol_name().into(),
            address_or(&socket.local, ""),
            address_or(&socket.remote, ""),
            quoted(&socket.interface.get()),
            socket.accelerated().to_string(),
            reason_name(socket).unwrap_or_default().into(),
            socket.last_hand_back.get().map_or("", Reason::name).into(),
        ];
        let numbers = Socket::FIELDS.iter().map(|field| (field.of)(socket).get().to_string());
        labels.into_iter().chain(numbers).collect::<Vec<_>>().join(",") + "\n"
    };
    snapshots.iter().flat_map(|it| it.sockets.iter().map(move |socket| row(it, socket))).collect()
}

/// A field that a spreadsheet neither splits nor takes for a formula.
fn quoted(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    if text.contains([',', ';', '"']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}
