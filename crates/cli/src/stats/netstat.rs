//! `vma_stats --view 5`: a list like netstat's.

use std::collections::HashMap;

use super::cells::address_or;
use super::listing::Listing;
use crate::table::Table;

/// The TCP states, in the order of the kernel's numbers, which start at 1.
const STATES: &str = "ESTABLISHED SYN_SENT SYN_RECV FIN_WAIT1 FIN_WAIT2 TIME_WAIT CLOSE \
    CLOSE_WAIT LAST_ACK LISTEN CLOSING";

pub(super) fn report(listing: &Listing) -> String {
    let mut table = Table::new(&[
        "Proto",
        "Offloaded",
        ">Recv-Q",
        ">Send-Q",
        "Local Address",
        "Foreign Address",
        "State",
        "Inode",
        "PID/Program name",
        "Reason",
    ]);
    let states = tcp_states(listing.pid);
    for socket in &listing.sockets {
        table.row([
            socket.protocol_name().into(),
            if socket.is_accelerated() { "Yes" } else { "No" }.into(),
            socket.rx_queue_bytes.get().to_string(),
            socket.tx_queue_bytes.get().to_string(),
            address_or(&socket.local, "0.0.0.0:*"),
            address_or(&socket.remote, "0.0.0.0:*"),
            states.get(&socket.inode.get()).copied().unwrap_or("-").into(),
            socket.inode.get().to_string(),
            format!("{}/{}", listing.pid, listing.process.program.get()),
            socket.why().map_or("-", |why| why.name()).into(),
        ]);
    }
    table.to_string()
}

/// Each TCP socket's state, by inode. An adopted connection shows as established in the kernel too.
fn tcp_states(pid: u32) -> HashMap<u64, &'static str> {
    let read = |name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}"));
    let tables = ["tcp", "tcp6"].map(|name| read(name).unwrap_or_default());
    let entry = |line: &str| {
        let mut columns = line.split_whitespace();
        let state = usize::from_str_radix(columns.nth(3)?, 16).ok()?;
        Some((columns.nth(5)?.parse().ok()?, STATES.split(' ').nth(state.checked_sub(1)?)?))
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(entry).collect()
}
