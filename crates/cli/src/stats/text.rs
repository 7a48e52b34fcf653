//! Reports for people.

use std::collections::BTreeMap;
use std::fmt::Write;

use shunt_stats::{Counter, Kind, Record, Snapshot};

use super::cells::{address_or, drops, packets, path, share, sum};
use crate::table::{Table, brief};

/// `per` is `/s` if the totals are rates.
pub(super) fn report(snapshots: &[Snapshot], per: &str, verbose: bool) -> String {
    let sections = snapshots.iter().flat_map(|snapshot| {
        [
            summary(snapshot, per),
            sockets(snapshot, per),
            reasons(snapshot),
            rings(snapshot, per),
            multiplexers(snapshot, per),
            groups(snapshot),
            if verbose { details(snapshot, per) } else { String::new() },
        ]
    });
    sections.filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn summary(snapshot: &Snapshot, per: &str) -> String {
    let Snapshot { pid, process, totals, sockets, .. } = snapshot;
    let (fast, slow) = packets(totals);
    let accelerated = sockets.iter().filter(|socket| socket.accelerated()).count();
    let mut text = format!(
        "{} (pid {pid}): {accelerated} of {} sockets accelerated\n",
        process.program.get(),
        sockets.len()
    );
    let status = process.status.get();
    if !status.is_empty() {
        let _ = writeln!(text, "  {status}");
    }
    for ring in snapshot.rings.iter().filter(|ring| !ring.fallback.get().is_empty()) {
        let [interface, device] = [&ring.interface, &ring.device].map(|label| label.get());
        let _ = writeln!(text, "  {interface} fell back to {device}: {}", ring.fallback.get());
    }
    let _ =
        writeln!(text, "  packets{per}: {fast} accelerated ({}), {slow} kernel", share(fast, slow));
    let [adoptions, hand_backs, hits, sleeps, timeouts] = [
        &totals.adoptions,
        &totals.hand_backs,
        &process.spin_hits,
        &process.sleeps,
        &process.timeouts,
    ]
    .map(Counter::get);
    let _ = writeln!(text, "  adoptions{per}: {adoptions}, hand-backs{per}: {hand_backs}");
    let _ =
        writeln!(text, "  waits{per}: {hits} ended spinning, {sleeps} slept, {timeouts} timed out");
    let _ = writeln!(text, "  longest pause: {} us", process.longest_pause_us.get());
    text
}

/// A table whose `counted` headings are aligned to the right and end in `per`.
fn table_of_counts(before: &[&str], counted: &[&str], per: &str, after: &[&str]) -> Table {
    let counted: Vec<_> = counted.iter().map(|heading| format!(">{heading}{per}")).collect();
    let counted: Vec<_> = counted.iter().map(String::as_str).collect();
    Table::new(&[before, &counted, after].concat())
}

fn sockets(snapshot: &Snapshot, per: &str) -> String {
    let counted = ["TX", "RX", "BYTES", "KERNEL-TX", "KERNEL-RX", "BYTES", "DROPS", "RETR"];
    let mut table =
        table_of_counts(&[">FD", "PROTO", "LOCAL", "REMOTE", "PATH"], &counted, per, &[]);
    for socket in &snapshot.sockets {
        let labels = [
            socket.fd.get().to_string(),
            socket.protocol_name().into(),
            address_or(&socket.local, "-"),
            address_or(&socket.remote, "-"),
            path(socket),
        ];
        let numbers = [
            socket.tx_packets.get(),
            socket.rx_packets.get(),
            sum([&socket.tx_bytes, &socket.rx_bytes]),
            socket.kernel_tx_packets.get(),
            socket.kernel_rx_packets.get(),
            sum([&socket.kernel_tx_bytes, &socket.kernel_rx_bytes]),
            drops(socket),
            socket.retransmissions.get(),
        ];
        table.row(labels.into_iter().chain(numbers.map(brief)));
    }
    table.to_string()
}

fn reasons(snapshot: &Snapshot) -> String {
    let reasons = snapshot.sockets.iter().filter_map(|socket| socket.reason.get());
    let reasons: BTreeMap<_, _> = reasons.map(|it| (it.name(), it.sentence())).collect();
    let mut by_rule = BTreeMap::<_, Vec<_>>::new();
    for socket in &snapshot.sockets {
        if let Some(rule) = snapshot.process.host_rules.name(socket.host_rule.get()) {
            by_rule.entry(rule).or_default().push(socket.fd.get());
        }
    }
    let rules = by_rule.iter().map(|(rule, fds)| match fds[..] {
        [fd] => format!("{rule} keeps traffic of fd {fd} on the kernel.\n"),
        _ => format!("{rule} keeps traffic of {} sockets on the kernel.\n", fds.len()),
    });
    reasons.iter().map(|(name, sentence)| format!("{name}: {sentence}\n")).chain(rules).collect()
}

fn rings(snapshot: &Snapshot, per: &str) -> String {
    let counted = ["TX", "RX", "WQES", "TX-CQES", "RX-CQES", "ERRORS", "DROPS"];
    let mut table = table_of_counts(&["RING", "DEVICE"], &counted, per, &[">FREE-BUFFERS"]);
    for ring in &snapshot.rings {
        let numbers = [
            ring.tx_packets.get(),
            ring.rx_packets.get(),
            ring.send_wqes.get(),
            ring.send_completions.get(),
            ring.receive_completions.get(),
            ring.error_completions.get(),
            sum([
                &ring.receive_drops,
                &ring.drops_malformed,
                &ring.drops_checksum,
                &ring.drops_martian,
                &ring.drops_no_socket,
            ]),
        ];
        let buffers = format!("{}/{}", ring.free_buffers.get(), ring.total_buffers.get());
        let labels = [ring.interface.get(), ring.device.get()];
        table.row(labels.into_iter().chain(numbers.map(brief)).chain([buffers]));
    }
    table.to_string()
}

pub(super) fn multiplexers(snapshot: &Snapshot, per: &str) -> String {
    let counted = ["CALLS", "READY", "KERNEL-READY", "TIMEOUTS", "ERRORS", "SPIN-MS"];
    let mut table = table_of_counts(&["WAIT"], &counted, per, &[">HITS"]);
    for it in &snapshot.multiplexers {
        let ((call, fd), (hits, misses)) = (it.name(), it.hits_and_misses());
        let name = fd.map_or(call.into(), |fd| format!("{call} {fd}"));
        let numbers = [&it.calls, &it.ready, &it.kernel_ready, &it.timeouts, &it.errors];
        let numbers = numbers.map(Counter::get).into_iter().chain([it.spin_us.get() / 1000]);
        table.row([name].into_iter().chain(numbers.map(brief)).chain([share(hits, misses)]));
    }
    table.to_string()
}

pub(super) fn groups(snapshot: &Snapshot) -> String {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for group in &snapshot.groups {
        let key = (address_or(&group.address, "-"), group.interface.get());
        members.entry(key).or_default().push(group.fd.get().to_string());
    }
    let mut table = Table::new(&["GROUP", "INTERFACE", "FDS"]);
    for ((group, interface), fds) in members {
        table.row([group, interface, fds.join(",")]);
    }
    table.to_string()
}

/// Every counter of every socket and ring.
pub(super) fn details(snapshot: &Snapshot, per: &str) -> String {
    let sockets = snapshot.sockets.iter().map(|socket| {
        let handed_back = socket.last_hand_back.get();
        let handed_back = handed_back.map(|it| format!(", last handed back for {}", it.name()));
        format!(
            "fd {}, {} {} to {}, inode {}, {}{}\n{}",
            socket.fd.get(),
            socket.protocol_name(),
            address_or(&socket.local, "-"),
            address_or(&socket.remote, "-"),
            socket.inode.get(),
            path(socket),
            handed_back.unwrap_or_default(),
            numbers(socket, per)
        )
    });
    let rings = snapshot.rings.iter().map(|ring| {
        format!("ring on {}, {}\n{}", ring.interface.get(), ring.device.get(), numbers(ring, per))
    });
    sockets.chain(rings).collect::<Vec<_>>().join("\n")
}

fn numbers<R: Record>(record: &R, per: &str) -> String {
    let cell = |field: &shunt_stats::Field<R>| {
        let name = format!("{}{}", field.name, if field.kind == Kind::Total { per } else { "" });
        format!("  {name:<22}{:>14}", (field.of)(record).get())
    };
    R::FIELDS.chunks(2).map(|pair| pair.iter().map(cell).collect::<String>() + "\n").collect()
}
